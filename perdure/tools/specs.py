"""What a model is told about its tools."""

from collections.abc import Iterable

from perdure.settings import EMBEDDED
from perdure.tools.toolbox import BUILT_IN
from perdure.types.messages import ToolSpec

# Given the full descriptions, the embedded model makes paths up. After a change here, run the opt-in tests.
_BRIEF = {
    "delegate": "Give a task to another agent, which sees only this text, and get its answer.",
    "edit_file": "Replace the text old, which must occur exactly once in the file, with new.",
    "list_files": "List the files under a folder. Optional: pattern, such as *.py.",
    "read_file": "Read a text file. Optional: offset (first line), limit (number of lines).",
    "search_files": "Find the lines that match a regular expression in the files under path.",
    "shell": "Run a shell command in the workspace. Optional: timeout in seconds (default 120).",
    "sleep": "Wait for some seconds, or even days.",
    "write_file": "Create or overwrite a file.",
}
_ADVANCED = ("background", "context", "glob", "replace_all", "unsandboxed")


def specs_for(model: str, specs: Iterable[ToolSpec]) -> list[ToolSpec]:
    """The embedded model gets the built-in tools in few words, and less their advanced parts."""
    if model != EMBEDDED:
        return list(specs)
    built_in = [each.spec for each in BUILT_IN.values() if each.name != "ask_user"]
    offered = [spec for spec in specs if spec not in built_in or spec.name in _BRIEF]
    return [_brief(spec) if spec in built_in else spec for spec in offered]


def _brief(spec: ToolSpec) -> ToolSpec:
    fields = spec.parameters["properties"]
    assert isinstance(fields, dict)
    basic = {name: field for name, field in fields.items() if name not in _ADVANCED}
    return ToolSpec(name=spec.name, description=_BRIEF[spec.name], parameters={**spec.parameters, "properties": basic})
