"""The project's notes for agents: each folder's `AGENTS.md`, or else its `CLAUDE.md`, and what that imports."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from perdure.settings import Settings
from perdure.text import clean, decode, redact
from perdure.tools import paths
from perdure.tools.base import ToolError, traits_of
from perdure.tools.files.workspace import Workspace
from perdure.types.messages import Function, Message

NAMES = ("AGENTS.md", "CLAUDE.md")
LONGEST = 32_000
MOST_FILES = 50
MOST_WORDS = 100
"""Of a command, in which to look for paths."""

_FOLLOW = "Follow the project's instructions. A later file overrides an earlier one, and the user both."
_ARRIVED = "[perdure] These instructions hold in their folders, where you now work. Mend what you did against them."
_CODE = re.compile(r"^ *(```|~~~).*?^ *\1|`[^`\n]*`", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"(?<![^\s(])@((?:\\ |[^\s)])*[^\s).,;:!?])")


def at_the_start(settings: Settings, root: Path, workspace: Path, start: Path) -> str:
    """Give the notes from the project's `root` down to the folder where the user is."""
    found = _tagged(settings, _read(Workspace(settings, root), _down_to(root, start), settings.secrets), workspace)
    return "\n\n".join([_FOLLOW, *found]) if found else ""


def named_paths(messages: Sequence[Message]) -> list[str]:
    """List what may be a path in the calls of the last reply."""
    last = next((each for each in reversed(messages) if each.role == "assistant"), None)
    return [path for call in (last and last.tool_calls) or () for path in _paths_in(call.function)]


def on_arrival(settings: Settings, root: Path, named: list[str], prompt: str, messages: Sequence[Message]) -> str:
    """Give the notes of the folders on the way to these paths, less those that the model has.

    So notes that a summary has replaced come again.
    """
    view = paths.View(settings, root)
    inside = filter(os.path.lexists, (view.on_disk(Path(os.path.normpath(root / path))) for path in named))
    if not (folders := [folder for path in inside for folder in _down_to(root, path)[1:] if _has_notes(folder)]):
        return ""
    known = "\n".join([prompt, *(each.content for each in messages if each.content.startswith(_ARRIVED))])
    unknown = [each for each in dict.fromkeys(folders) if not any(_tag(each / name, root) in known for name in NAMES)]
    files = _read(Workspace(settings, root), unknown, settings.secrets) if unknown else {}
    new = {real: text for real, text in files.items() if _tag(real, root) not in known}
    return clean("\n\n".join([_ARRIVED, *_tagged(settings, new, root)])) if new else ""


def _paths_in(call: Function) -> list[str]:
    traits = traits_of(call.name)
    with suppress(ValueError, LookupError, TypeError):
        if name := traits.path or traits.command:
            text = str(json.loads(call.arguments)[name])
            return [text] if traits.path else re.findall(r"[\w./@+-]+", text)[:MOST_WORDS]
    return []


def _has_notes(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in NAMES)


def _down_to(root: Path, path: Path) -> list[Path]:
    return [folder for folder in (*reversed(path.parents), path) if folder.is_relative_to(root)]


def _read(project: Workspace, folders: Iterable[Path], secrets: list[str]) -> dict[Path, str]:
    """Read each folder's notes, and after each file those that it imports."""
    found: dict[Path, str] = {}

    def add(path: Path) -> bool:
        # Located as a tool would, since a link or an import in a cloned repository could name any file of the user's.
        with suppress(OSError, ToolError):
            real = project.locate(str(path))
            if real in found or not (real.is_relative_to(project.root) and real.is_file()):
                return real in found
            with real.open("rb") as file:
                text = redact(clean(decode(file.read(4 * LONGEST))), secrets).replace("\r\n", "\n").strip()
            if text and len(found) < MOST_FILES:
                found[real] = text
                for name in _imports(text):
                    add(real.parent / name)
        return path in found or paths.real(path) in found

    for folder in folders:
        any(add(folder / name) for name in NAMES)
    return found


def _imports(text: str) -> Iterator[str]:
    return (name.replace("\\ ", " ").partition("#")[0] for name in _IMPORT.findall(_CODE.sub("", text)))


def _tag(real: Path, workspace: Path) -> str:
    return f'<instructions path="{os.path.relpath(real, workspace)}">'


def _tagged(settings: Settings, files: dict[Path, str], workspace: Path) -> list[str]:
    """Share the room between the files. A small window must keep most of itself for the work."""
    room, shares = min(LONGEST, settings.context_tokens or LONGEST), {}
    for done, real in enumerate(sorted(files, key=lambda real: len(files[real]))):
        shares[real] = min(len(files[real]), room // (len(files) - done))
        room -= shares[real]
    rest = "\n[The rest is left out. Read it in the file.]"
    return [
        f"{_tag(real, workspace)}\n{text[: shares[real]]}{rest * (len(text) > shares[real])}\n</instructions>"
        for real, text in files.items()
    ]
