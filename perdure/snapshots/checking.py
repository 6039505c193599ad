"""What a check needs to know of the files: which have changed, and whether it has seen them before."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from perdure.snapshots import TurnFiles, inventory, scanning
from perdure.snapshots.copies import Copy
from perdure.snapshots.objects import MARK, Change, Objects, compare_trees, edit_tree, entry_at, is_folder
from perdure.store import turns
from perdure.text import clean, digest, headline

_BYTECODE = re.compile(r"(^|/)__pycache__(/|$)")
_TEST_OR_CONFIGURATION = re.compile(
    r"(^|/)(tests?|specs?|__tests__|testdata|\.github|\.ci)/"
    r"|(^|/)(test_[^/]*|[^/]*[._](test|spec)\.\w+|[^/]*Tests?\.\w+|[^/]*\.(toml|ini|cfg)|[^/]*\.config\.\w+|\.[^/]*rc"
    r"|conftest\.py|noxfile\.py|setup\.py|Makefile|justfile|package\.json|tsconfig\.json|pom\.xml|\.gitignore)$"
)


def changes(turn: TurnFiles, old: str, new: str) -> list[Change]:
    """List what differs between two snapshots, less folders and the caches that any run of a tool leaves."""
    with turn.open() as objects:
        if turn.plan.copy_id:
            Copy(turn, objects).fetch(old, new)
        objects.pin(turn.owner, *filter(objects.has, [old]))
        return _changes(objects, old, new)


def unchecked(turn: TurnFiles, objects: Objects, writes: Sequence[Change] | None) -> str | None:
    """Say why the workspace with these writes, or else the copy, is not known to pass the turn's check."""
    if not turn.plan.has_check:
        return None
    if not ((check := turn.read(turns.get, turn.turn_id).verdict) and check.passed and check.snapshot):
        return "The turn's check has not passed on these files."
    copy = Copy(turn, objects)
    copy.fetch(check.snapshot, merged := copy.state().snapshot or check.snapshot)
    if writes is not None:
        now = scanning.take(objects, turn.workspace, turn.private, turn.owner).id
        merged = edit_tree(objects, now, {path: new for path, _, new in writes})
    paths = [clean(each.path) for each in _changes(objects, check.snapshot, merged) if not each.omission]
    return f"These differ from the files that passed the check: {headline(', '.join(paths), 500)}" if paths else None


def version(turn: TurnFiles, base: str, snapshot: str) -> str:
    """Name the files as they now are. What git ignores counts too, and so do installed packages."""
    with turn.open() as objects:
        scan = scanning.take(objects, turn.root, turn.private, turn.owner)
        left_out = inventory.take(objects, turn.root, scan, turn.private, None)
        objects.flush()
        since = base if objects.has(base) else None
    tops = [turn.root / path for path, _ in scan.top.left_out]
    packages = [top for top in tops if top.name == "node_modules"]
    packages += [folder for top in tops for folder in top.glob("lib/*/site-packages")]
    installed = [inventory.version_of(turn.root, str(each.relative_to(turn.root)), "ignored") for each in packages]
    return digest(ascii([changes(turn, since, snapshot) if since else snapshot, left_out, installed]))


def protected(turn: TurnFiles, changed: Sequence[Change]) -> list[Change]:
    """Pick the changes to the turn's protected paths. To hide a folder above one from git is to change it."""

    def is_protected(change: Change, pattern: str) -> bool:
        if change.omission and pattern.startswith(f"{change.path}/"):
            return True
        return pattern == "." or _is_within(change.path, pattern)

    patterns = [posixpath.normpath(each) for each in turn.plan.protect]
    return [change for change in changed if any(is_protected(change, pattern) for pattern in patterns)]


def hidden_folder(turn: TurnFiles, snapshot: str) -> str | None:
    """Find a protected folder, or one above a protected path, whose changes no snapshot would show."""
    with turn.open() as objects:
        for pattern in map(PurePosixPath, turn.plan.protect):
            for path in map(str, (pattern, *pattern.parents)):
                entry = entry_at(objects, snapshot, path)
                if entry and entry.mode == MARK and (turn.root / path).is_dir():
                    return path
    return None


def tests_and_configuration(changed: Sequence[Change]) -> list[str]:
    return [clean(change.path) for change in changed if _TEST_OR_CONFIGURATION.search(change.path)]


def _is_within(path: str, pattern: str) -> bool:
    """`*` is any text and `**/` any folders, or none. The rest is literal, as the brackets of `app/[id]` are."""
    expression = re.escape(pattern).replace(r"\*\*/", "(.*/)?").replace(r"\*", ".*").replace(r"\?", ".")
    return bool(re.fullmatch(f"{expression}(/.*)?", path, re.DOTALL))


def _changes(objects: Objects, old: str, new: str) -> list[Change]:
    found = (each for each in compare_trees(objects, old, new) if not _is_cache(each))
    return [each for each in found if any(side and not is_folder(side) for side in (each.old, each.new))]


def _is_cache(change: Change) -> bool:
    return bool(_BYTECODE.search(change.path) or (change.omission and inventory.is_cache(change.path)))
