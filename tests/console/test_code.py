"""The console's JavaScript with no browser. Run this file to rewrite `api.d.ts` from the API's own types."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from pydantic.json_schema import models_json_schema

from perdure.server.access import Caller
from perdure.server.responses import Problem
from perdure.types.batches import Batch, ItemResult
from perdure.types.conversations import Items
from perdure.types.schedules import Schedule
from perdure.types.snapshots import Diff
from perdure.types.tenants import DailyUsage
from perdure.types.turns import Overwrite

ROOT = Path(__file__).parents[2]
TYPES = ROOT / "perdure/console/api.d.ts"
READ = (Batch, Caller, DailyUsage, Diff, ItemResult, Items, Overwrite, Problem, Schedule)


def spelt(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " | ".join(map(json.dumps, values))
    if kinds := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(spelt, kinds))
    if "properties" in schema:
        return "{\n" + "".join(f"    {name}: {spelt(each)};\n" for name, each in schema["properties"].items()) + "  }"
    match schema.get("type", "any"):
        case "array":
            return f"Array<{spelt(schema['items'])}>"
        case "object":
            return f"Record<string, {spelt(schema['additionalProperties'])}>"
        case kind:
            return kind.replace("integer", "number")


def declarations():
    schemas = models_json_schema([(each, "serialization") for each in READ])[1]["$defs"]
    types = "".join(f"  type {name} = {spelt(schema)};\n" for name, schema in schemas.items())
    head = "// What the HTTP API gives. tests/console/test_code.py writes this file."
    return f"{head}\n\ndeclare namespace Api {{\n{types}}}\n"


def test_the_console_is_checked_against_the_types_that_the_api_has():
    assert TYPES.read_text() == declarations(), "Run .venv/bin/python tests/console/test_code.py"


def test_the_pure_functions():
    done = subprocess.run(["node", "--test", Path(__file__).with_name("state.test.js")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
def test_the_wheel_has_all_of_the_console_and_none_of_what_checks_it(wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {str(path.relative_to(ROOT)) for path in TYPES.parent.rglob("*") if path.is_file()} <= packed
    assert not [name for name in packed if "node_modules" in name]


if __name__ == "__main__":
    TYPES.write_text(declarations())
