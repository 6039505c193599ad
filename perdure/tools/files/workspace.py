"""Which files the file tools may touch, and what a model may have meant by a path or a glob."""

import difflib
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import translate
from pathlib import Path
from typing import Self

import bracex

from perdure.settings import FILES, Settings, is_secret_file
from perdure.tools import paths, permissions
from perdure.tools.base import ToolContext, ToolError
from perdure.tools.paths import git
from perdure.tools.shell import sandbox
from perdure.types.tenants import TENANTS_FOLDER

IGNORED = "ignored by git (give one as path to look in it)"
_OUTSIDE = "outside the workspace"
_PRIVATE = "settings or state, which tools may not touch"
_SECRET = "a file of secrets, which tools may not touch"

_NOT_A_PATH = re.compile(r"""^\s|\s$|[\n\\]|^(["'`]).*\1$|^\w+://|^([A-Za-z]:|~[\w.-]+|\$[A-Z_]+|\$\{\w+\}|%\w+%)/""")
"""Quotes, a variable, a scheme, a drive or a backslash, which something else would have resolved."""


@dataclass
class Listing:
    files: dict[str, Path] = field(default_factory=dict)
    """Where on disk each name is."""
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """Names by the reason why. That of a folder ends in a slash."""

    def skip(self, name: str, reason: str) -> None:
        self.skipped.setdefault(reason, []).append(name)


class Workspace:
    """A turn's folder, `read_paths` and `writable_paths`, less perdure's home and settings files, secrets, and what
    the sandbox or a rule forbids. A link counts as what it points to, and a path means what it does to a command."""

    def __init__(self, settings: Settings, root: Path, sandbox_id: str | None = None) -> None:
        self.root = paths.real(root)
        private = [paths.real(settings.folder / path) for path in (settings.home, settings.mcp_config, *FILES) if path]
        self._settings, self._is_sandboxed, self._sandbox_id = settings, settings.approval == "sandbox", sandbox_id
        self._tmp = sandbox.tmp_of(settings, sandbox_id) if sandbox_id and self._is_sandboxed else None
        self._view = paths.View(settings, self.root, self._tmp)
        self._original = self._view.original
        private += paths.hidden(settings, self.root) if self._is_sandboxed else []
        private += [path for path in map(paths.real, paths.credentials()) if path != self.root]
        if (tenants := settings.workspace / TENANTS_FOLDER) in self._original.parents:  # even if `read_paths` has them
            private.append(paths.real(tenants))
        # Folded, since many file systems take .ENV for .env. A home that holds the workspace does not hide it.
        self._private = tuple(_prefix(path).casefold() for path in private)
        self._private_inside = tuple(_prefix(path).casefold() for path in private if path not in self.root.parents)
        self._inside = _prefix(self.root)
        self._scratch = (_prefix(self._tmp),) if self._tmp else ()
        extra = (_prefix(paths.real(path)) for path in settings.writable_paths)
        self._writable = (self._inside, *self._scratch, *extra)
        self._readable = (*self._writable, *(_prefix(paths.real(path)) for path in settings.read_paths))

    @classmethod
    def of(cls, context: ToolContext) -> Self:
        return cls(context.settings, context.workspace, context.sandbox_id)

    def locate(self, path: str, *, writing: bool = False) -> Path:
        """Where `path` really is. It need not exist."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        with self.plain_errors(path):
            real = self._resolve(path)
        if (refusal := self._refusal(real)) == _OUTSIDE:
            root = sandbox.seen_at(self._settings, self.root)
            raise ToolError(f"{path} is {refusal}, which is {root}.{self._hint(path)}")
        if refusal:
            raise ToolError(f"{path} is {refusal}.")
        if self._sandbox_id and _prefix(real).startswith(self._scratch):
            sandbox.mark(self._settings, self._sandbox_id)  # no command may have made the folder yet
        if writing:
            self._require_writable(path, real)
        return real

    def existing(self, path: str, *, writing: bool = False) -> Path:
        """Where the regular file `path` really is. A hint for a miss takes a walk, so call this in a thread."""
        with self.plain_errors(path):
            regular(real := self.locate(path, writing=writing), path)
        return real

    def check_new(self, path: str, real: Path) -> None:
        """Refuse to create what is more likely a slip than a name."""
        if _NOT_A_PATH.search(path):
            advice = "Give a plain path, with / between folders, and no quotes, variables or outer spaces."
            raise ToolError(f"{path!r} was not created. {advice}{self._hint(path)}")
        first_new = _first_missing(real)
        for entry in first_new.parent.iterdir():
            if folded(entry.name) == folded(first_new.name):
                meant = self.name(entry / real.relative_to(first_new))
                raise ToolError(f"{path} was not created: its name is all but taken. Did you mean {meant}?")

    def name(self, path: Path) -> str:
        if (text := str(path)).startswith(self._inside) and not f"{text}/".startswith(self._scratch):
            return text.removeprefix(self._inside)
        return str(self._view.seen(path))

    def listing(self, path: str, glob: str | None = None) -> Listing:
        """The regular files at or under `path` that match `glob`, in order, and what was not looked at."""
        start, found = self.locate(path), Listing()
        with self.plain_errors(path):
            if start.is_dir():
                # Whoever names a folder whose contents git ignores wants to see into it.
                ignored = start != self.root and git(start, "check-ignore", "--no-index", "any-name")
                self._walk(start, found, ask_git=not ignored)
            else:
                regular(start, path)
                found.files[self.name(start)] = start
        matches = matcher(glob and glob.removeprefix(self._inside).removeprefix(_prefix(self._original)))
        skipped = {why: [n for n in each if n.endswith("/") or matches(n)] for why, each in found.skipped.items()}
        files = {name: real for name, real in found.files.items() if matches(name)}
        return Listing(files, {why: each for why, each in skipped.items() if each})

    @contextmanager
    def plain_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ToolError(f"There is no file or folder {path}.{self._hint(path)}") from None
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from None

    def _require_writable(self, path: str, real: Path) -> None:
        if not _prefix(real).startswith(self._writable):
            raise ToolError(f"{path} is {_OUTSIDE}, in a folder that may only be read.")
        # Again, since an earlier call of the same reply may have made a link.
        if rule := self._denial("write_file", real):
            raise ToolError(f"{path} is denied by the rule {rule}.")
        fixed = paths.read_only(self._settings, self.root) if self._is_sandboxed else []
        if _prefix(real).casefold().startswith(tuple(_prefix(each).casefold() for each in fixed)):
            raise ToolError(f"{path} is read-only in the sandbox, since it could run code outside it. Ask the user.")

    def _resolve(self, path: str) -> Path:
        return self._view.resolve(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises on ~$report.docx

    def _followed(self, on_disk: Path) -> Path:
        return self._view.resolve(self._view.seen(on_disk))

    def _hint(self, path: str) -> str:
        found = Listing()
        with suppress(OSError):
            self._walk(self.root, found, ask_git=True)
            # Its neighbours count even where git ignores them, or they are in `read_paths`.
            beside = _first_missing(self._resolve(path)).parent.iterdir()
            found.files |= {self.name(each): each for each in beside if not self._refusal(self._followed(each))}
        folders = {name.rpartition("/")[0] for name in found.files}
        folders |= {str(above) for folder in folders for above in Path(folder).parents if not above.is_absolute()}
        meant = nearest(path, [*found.files, *sorted(folders - {"", "."})])
        return f" Did you mean {' or '.join(meant)}?" if meant else ""

    def _walk(self, folder: Path, found: Listing, *, ask_git: bool) -> None:
        known = _listed_by_git(folder, "--cached") if ask_git else []
        for name in _listed_by_git(folder, "--ignored", "--directory") if known else []:
            found.skip(self.name(folder / name) + "/" * name.endswith("/"), IGNORED)
        parents: dict[Path, Path] = {}
        for name in sorted(set(known or (each.name for each in folder.iterdir())) - {".git"}):
            path = folder / name
            try:
                if path.parent not in parents:
                    parents[path.parent] = self._followed(path.parent)
                real = parents[path.parent] / path.name
                real = self._followed(real) if real.is_symlink() else real
                if refusal := self._refusal(real):
                    found.skip(self.name(path) + "/" * real.is_dir(), refusal)
                elif real.is_file():
                    found.files[self.name(path)] = real
                elif real == path and real.is_dir():
                    self._walk(path, found, ask_git=(path / ".git").exists())
                elif real.is_dir():
                    found.skip(f"{self.name(path)}/", "a link (give one as path to look in it)")
            except OSError:
                found.skip(f"{self.name(path)}/", "unreadable")

    def _refusal(self, real: Path) -> str | None:
        text = _prefix(real)
        inside = text.startswith(self._inside)
        if not (inside or text.startswith(self._readable)):
            return _OUTSIDE
        private = () if text.startswith(self._scratch) else self._private_inside if inside else self._private
        if text.casefold().startswith(private) or (real.name.casefold() in FILES and not real.is_dir()):
            return _PRIVATE
        if is_secret_file(real.name) and not real.is_dir():
            return _SECRET
        rule = self._settings.deny and self._denial("read_file", real)
        return f"denied by the rule {rule}" if rule else None

    def _denial(self, tool: str, real: Path) -> str | None:
        rule = permissions.denial(tool, real, self.root, self._settings.deny)
        return rule or permissions.denial(tool, self._view.seen(real), self._original, self._settings.deny)


def _listed_by_git(folder: Path, *options: str) -> list[str]:
    listed = git(folder, "ls-files", "-z", "--others", "--exclude-standard", *options)
    return [name for name in listed.split("\0") if name not in ("", "./")]


def _first_missing(real: Path) -> Path:
    return next(path for path in (real, *real.parents) if path.parent.exists())


def _prefix(folder: Path) -> str:
    return f"{folder}/".replace("//", "/")


def regular(real: Path, path: str) -> os.stat_result:
    """Refuse anything but a regular file: to open a FIFO or a device may block for ever."""
    status = real.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{path} is a folder. list_files shows what is in it.")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file.")
    return status


def folded(name: str) -> str:
    """Fold a name, so that names which look the same but for their case are equal."""
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")


def nearest(path: str, names: Iterable[str]) -> list[str]:
    """Up to three of `names` whose last part is most like that of `path`, the likeliest first."""
    wanted = re.sub(r"(:\d+)+$", "", folded(path[-500:]).replace("\\", "/").strip("\"'`@ \t\r\n")).rstrip("/")
    by_last_part: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        by_last_part.setdefault(folded(name).rpartition("/")[2], []).append(name)
    last = wanted.rpartition("/")[2]
    alike = [last] if last in by_last_part else difflib.get_close_matches(last, by_last_part, cutoff=0.75)
    alike = alike or [part for part in by_last_part if part.rpartition(".")[0] == (last.rpartition(".")[0] or last)]
    found = [name for part in alike for name in by_last_part[part]]
    return sorted(found, key=lambda name: -difflib.SequenceMatcher(None, wanted, folded(name)).ratio())[:3]


def matcher(glob: str | None) -> Callable[[str], bool]:
    """Make a test of file names from a glob.

    A glob matches at any depth, and a folder stands for its files. It may have {a,b}, commas and a leading !.
    """
    if not glob:
        return lambda name: True
    try:
        # In fnmatch a * also crosses folders, so all that **/ adds is that it may stand for none.
        globs = [each.strip() for each in bracex.expand("{" + glob.replace("**/", "{,*/}") + ",}", limit=1000)]
    except (bracex.ExpansionLimitException, RecursionError):
        raise ToolError("The glob stands for more than 1,000 patterns. Use fewer braces.") from None
    wanted = _regex([each for each in globs if each and not each.startswith("!")] or ["*"], glob)
    unwanted = _regex([each[1:] for each in globs if each.startswith("!")], glob)
    return lambda name: bool(wanted.match(f"/{name}/") and not unwanted.match(f"/{name}/"))


def _regex(globs: list[str], whole: str) -> re.Pattern[str]:
    # Brackets and commas are also tried as they stand, for a name such as app/[id]/page.tsx.
    plain = [each.removeprefix("./").strip("/") for each in [*globs, whole] if globs]
    forms = {form for each in plain for form in (each, each.replace("[", "[[]"))}
    return re.compile("|".join(translate(f"*/{form}/*") for form in forms) or "(?!)")
