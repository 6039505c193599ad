import json
import sys

import pytest

from perdure.errors import SettingsError
from perdure.settings import Settings
from perdure.tools import Toolbox

SOURCE = 'from perdure.tools import tool\n\n@tool\ndef {}(order: str) -> str:\n    "Do it."\n    return order\n'


@pytest.fixture(autouse=True)
def own_imports(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("shop", "other"):
        sys.modules.pop(name, None)


def test_the_built_in_tools_are_on_by_default():
    toolbox = Toolbox(Settings())
    names = ["delegate", "edit_file", "list_files", "read_file", "search_files", "shell", "sleep"]
    assert toolbox.names() == [*names, "stop_command", "write_file"]
    assert [name for name in names if toolbox.get(name).detached] == ["shell"]


def test_sleep_and_delegate_check_their_arguments():
    toolbox = Toolbox(Settings())
    sleep, delegate = toolbox.get("sleep"), toolbox.get("delegate")
    assert sleep.check('{"seconds": 0}') is delegate.check('{"task": "Count."}') is None
    assert all(sleep.check(f'{{"seconds": {seconds}}}') for seconds in ("-1", "1e9", "NaN"))
    assert all(delegate.check(json.dumps({"task": task})) for task in (" ", "x" * 100_001))


def test_own_tools_turn_the_built_in_ones_off_unless_they_are_named(workspace):
    (workspace / "shop.py").write_text(SOURCE.format("refund"))
    assert Toolbox(Settings(tools="shop")).names() == ["refund"]
    assert Toolbox(Settings(tools="shop,shop.py", builtin_tools="sleep")).names() == ["refund", "sleep"]
    assert len(Toolbox(Settings(tools="shop.py", builtin_tools="all")).names()) == 10


def test_a_file_may_share_its_name_with_a_library(workspace):
    (workspace / "json.py").write_text(SOURCE.format("refund"))
    assert Toolbox(Settings(tools="json.py")).names() == ["refund"]
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("x = 1\nimport nowhere", {}, r"shop.py, line 2: ModuleNotFoundError"),
        ("def (", {}, r"line 1"),
        ("raise SystemExit(1)", {}, "SystemExit"),
        ("x = 1", {}, "defines no tools"),
        ("", {"tools": "missing.py"}, "cannot load missing.py"),
        (SOURCE.format("sleep"), {}, "reserved"),
        (SOURCE.format("refund"), {"tools": "shop,other"}, "in shop and in other"),
        (SOURCE.format("shell"), {"builtin_tools": "all"}, "Two tools are named 'shell'"),
        (SOURCE.format("refund"), {"builtin_tools": "shel"}, "Did you mean 'shell'"),
        (SOURCE.format("refund"), {"approvals": {"refnd": "operator"}}, "Did you mean 'refund'"),
        (SOURCE.format("git__log"), {"mcp_servers": {"git": {"command": "git"}}}, "belongs to an MCP server"),
    ],
)
def test_a_mistake_is_reported_at_start(workspace, source, fields, message):
    (workspace / "shop.py").write_text(source)
    (workspace / "other.py").write_text(source)
    with pytest.raises(SettingsError, match=message):
        Toolbox(Settings(**{"tools": "shop.py", **fields}))
