"""A snapshot is a git tree that also has whole modes, empty folders, and a mark in the place of what was left out.

git rounds the modes as it reads, and takes a mark for a submodule. So it can still pack and compare such trees.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

from perdure.snapshots.objects import Objects
from perdure.text import digest
from perdure.types.snapshots import Omission

LINK, MARK = stat.S_IFLNK, 0o160000
_OMISSIONS: tuple[Omission, ...] = get_args(Omission)


class Entry(NamedTuple):
    mode: int
    id: str


class Change(NamedTuple):
    """A folder's entry has no id here: what is in it has changes of its own."""

    path: str
    old: Entry | None
    new: Entry | None

    @property
    def omission(self) -> Omission | None:
        """Why the path cannot be compared. To take a file that is no longer ignored for a new one would destroy it."""
        marks = [each for each in (self.new, self.old) if each and each.mode == MARK]
        return _OMISSIONS[int(marks[0].id[:8], 16) - 1] if marks else None

    def reversed(self) -> "Change":
        return Change(self.path, self.new, self.old)


def mark(why: Omission, version: object = None) -> Entry:
    return Entry(MARK, f"{_OMISSIONS.index(why) + 1:08x}{digest(repr(version))}")


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_file(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISREG(entry.mode)


def encode(entries: Mapping[str, Entry]) -> bytes:
    named = sorted((os.fsencode(name) + b"/" * is_folder(entry), entry) for name, entry in entries.items())
    return b"".join(b"%o %s\0%s" % (each.mode, name.rstrip(b"/"), bytes.fromhex(each.id)) for name, each in named)


def compare(objects: Objects, old: str | None, new: str | None, prefix: str = "") -> Iterator[Change]:
    """Each folder comes before what is in it."""
    if old == new:
        return
    olds, news = _read(objects, old), _read(objects, new)
    for name in sorted({name for name, _ in olds.items() ^ news.items()}):
        sides = olds.get(name), news.get(name)
        change = Change(prefix + name, *(each._replace(id="") if each and is_folder(each) else each for each in sides))
        if change.old != change.new:
            yield change
        if not change.omission:
            below = [each.id if each and is_folder(each) else None for each in sides]
            yield from compare(objects, below[0], below[1], f"{prefix}{name}/")


def build(objects: Objects, files: Mapping[str, Entry]) -> str:
    """A tree of just these files, by their paths."""
    entries, folders = {}, dict[str, dict[str, Entry]]()
    for path, entry in files.items():
        name, _, rest = path.partition("/")
        if rest:
            folders.setdefault(name, {})[rest] = entry
        else:
            entries[name] = entry
    entries |= {name: Entry(stat.S_IFDIR, build(objects, below)) for name, below in folders.items()}
    return objects.put("tree", encode(entries))


def _read(objects: Objects, id: str | None) -> dict[str, Entry]:
    data, at, entries = objects.get(id) if id else b"", 0, {}
    while at < len(data):
        end = data.index(0, at)
        mode, _, name = data[at:end].partition(b" ")
        entries[os.fsdecode(name)], at = Entry(int(mode, 8), data[end + 1 : end + 21].hex()), end + 21
    return entries
