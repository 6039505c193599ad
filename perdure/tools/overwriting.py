"""What a `write_file` would do, for whoever is asked to approve it."""

import difflib
import io
from pathlib import Path

from perdure.errors import Conflict
from perdure.settings import Settings
from perdure.text import redact
from perdure.tools import edits
from perdure.tools.base import ToolError
from perdure.tools.disk import regular
from perdure.tools.workspace import Workspace
from perdure.types.turns import Overwrite

LARGEST_COMPARED = 200_000


def overwrite(settings: Settings, root: Path, path: str, content: str) -> Overwrite:
    """It reads no file that the tools may not."""
    try:
        before = _present(Workspace(settings, root), path)
    except ToolError as error:
        raise Conflict(f"What it overwrites cannot be shown: {error}") from None
    old = redact((before or b"").decode(errors="replace"), settings.secrets)
    return Overwrite(is_new=before is None, lines=compared(old, edits.in_style_of(before or b"", content).decode()))


def compared(old: str, new: str) -> list[str]:
    """Every line of both, each after `-`, `+` or a space."""
    before, after = (io.StringIO(each, newline="\n").readlines() for each in (old, new))
    return list(difflib.unified_diff(before, after, n=len(before)))[3:] or [f" {same}" for same in after]


def _present(workspace: Workspace, path: str) -> bytes | None:
    if not workspace.root.is_dir():
        raise ToolError("the workspace is on another machine.")
    with workspace.plain_errors(path):
        if not (real := workspace.locate(path)).exists():
            return None
        regular(real, path)
        if real.stat().st_size > LARGEST_COMPARED:
            raise ToolError(f"{path} has over {LARGEST_COMPARED:,} bytes.")
        return real.read_bytes()
