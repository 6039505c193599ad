"""A tool's schema as providers accept it: a plain object, with no choice or reference at the top."""

import json
import re
from contextlib import suppress
from typing import Any

_CHOICES = ("anyOf", "oneOf", "allOf")
_REFUSED = (*_CHOICES, "$ref", "not", "enum", "const", "if", "then", "else")


def flattened(schema: dict[str, Any]) -> dict[str, Any]:
    """It allows all that `schema` does. The arguments are still checked against `schema` itself."""
    plain = {key: value for key, value in schema.items() if key not in _REFUSED} | {"type": "object"}
    if schema.keys() & set(_REFUSED):
        with suppress(LookupError, TypeError, AttributeError, ValueError, RecursionError):  # a broken schema
            fields, required = _gather(schema, schema)
            # A default holds only for its own branch.
            merged = {
                name: _without_default(each[0]) if len(each) == 1 else {"anyOf": each} for name, each in fields.items()
            }
            plain |= {"properties": merged | schema.get("properties", {}), "required": sorted(required)}
        text, moved = re.subn('"#/(anyOf|oneOf|allOf)/', r'"#/$defs/whole/\1/', json.dumps([plain, schema]))
        if moved:
            plain, whole = json.loads(text)
            plain["$defs"] = {**plain.get("$defs", {}), "whole": whole}
    return plain if "properties" in plain else {"additionalProperties": True, **plain, "properties": {}}


def _gather(schema: dict[str, Any], root: dict[str, Any]) -> tuple[dict[str, list[Any]], set[str]]:
    """The shapes that each field has in any branch, and the fields that every branch requires."""
    fields = {name: [shape] for name, shape in schema.get("properties", {}).items()}
    required = set(schema.get("required", ()))
    groups = [schema.get("anyOf"), schema.get("oneOf"), *([part] for part in schema.get("allOf", ()))]
    if "$ref" in schema:
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        groups.append([target])
    for group in filter(None, groups):
        branches = [_gather(branch, root) for branch in group]
        required |= set.intersection(*(needed for _, needed in branches))
        for name, shapes in (item for found, _ in branches for item in found.items()):
            known = fields.setdefault(name, [])
            known += [shape for shape in shapes if shape not in known]
    return fields, required


def _without_default(shape: Any) -> Any:
    return {key: value for key, value in shape.items() if key != "default"} if isinstance(shape, dict) else shape
