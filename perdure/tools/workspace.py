"""Which files the file tools may touch."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perdure.settings import FILES
from perdure.tools.base import ToolContext, ToolError


class Workspace:
    """A turn's folder, less perdure's home and settings files. A link counts as what it points to."""

    def __init__(self, context: ToolContext) -> None:
        settings = context.settings
        self.root = _real(context.workspace)
        private = [_real(Path(path)) for path in (settings.home, settings.mcp_config, *FILES) if path]
        # Folded, since many file systems take .ENV for .env. A home that holds the workspace does not hide it.
        self._private = tuple(f"{path}/".casefold() for path in private if path not in self.root.parents)
        self._inside = f"{self.root}/".replace("//", "/")

    def locate(self, path: str) -> Path:
        """Where `path` really is. It need not exist."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        real = _real(self.root / path)
        if refusal := self._refusal(real):
            raise ToolError(f"{path} {refusal}.")
        return real

    def name(self, path: Path) -> str:
        return str(path).removeprefix(self._inside)

    def files(self, path: str) -> Iterator[Path]:
        """The regular files at or under `path`, in order, less those that git ignores."""
        start = self.locate(path)
        if start.is_dir():
            return self._walk(start, ask_git=True)
        if not start.is_file():
            raise ToolError(f"There is no file or folder {path}.")
        return iter([start])

    def _walk(self, folder: Path, *, ask_git: bool) -> Iterator[Path]:
        # Git lists nothing in a folder that it ignores, but whoever names that folder wants to see into it.
        names = (ask_git and _known_to_git(folder)) or _entries(folder)
        parents: dict[Path, Path] = {}
        for name in sorted(set(names) - {".git"}):
            path = folder / name
            with suppress(OSError):
                if path.parent not in parents:
                    parents[path.parent] = _real(path.parent)
                real = _real(path) if path.is_symlink() else parents[path.parent] / path.name
                if self._refusal(real):
                    continue
                if real.is_file():
                    yield path
                elif real == path and real.is_dir():
                    yield from self._walk(path, ask_git=(path / ".git").exists())

    def _refusal(self, real: Path) -> str | None:
        text = f"{real}/"
        if not text.startswith(self._inside):
            return "is outside the workspace"
        if text.casefold().startswith(self._private) or (real.name.casefold() in FILES and not real.is_dir()):
            return "holds settings or state, which tools may not touch"
        return None


def _real(path: Path) -> Path:
    # Twice: at a loop of links, realpath gives up and leaves the links in the rest of the path unresolved.
    real = os.path.realpath(path)
    return Path(os.path.realpath(real))


def _entries(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _known_to_git(folder: Path) -> list[str]:
    # A repository's own settings can name a program as fsmonitor, and a read-only tool must not run it.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listed = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [name for name in os.fsdecode(listed).split("\0") if name not in ("", "./")]
