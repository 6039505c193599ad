"""Which folders a snapshot need not look at again, by Linux's inotify. In any doubt, it has to look."""

import ctypes
import os
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CHANGES = 0xFCE
"""A write, a close after one, a change of mode, a move, a creation or a deletion."""
_LOST = 0x6000
"""An unmount, or more events than the kernel keeps."""
_GONE = 0x8000
_EVENT = struct.Struct("iIII")
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630}
"""ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. Another machine's writes to a shared volume raise no event."""

_libc = ctypes.CDLL(None)


class Watch:
    """On one workspace. A folder is named by its path and a slash, and the top by nothing."""

    def __init__(self) -> None:
        self._fd, self._room = -1, 0
        self._folders: dict[int, str] = {}
        self._versions: dict[str, object] = {}
        self._touched, self._replaced = set[str](), set[str]()
        if sys.platform == "linux":
            with suppress(OSError):  # the user's editor needs watches too
                self._room = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 8
                self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._close = weakref.finalize(self, os.close, self._fd) if self._fd >= 0 else None

    @property
    def is_on(self) -> bool:
        return bool(self._close and self._close.alive)

    def give_up(self) -> None:
        if self._close:
            self._close()

    def catch_up(self) -> None:
        """Learn what has happened since the last time."""
        touched, self._replaced = set(self._versions), set()
        for number, kind, name in self._events():
            if kind & _LOST:
                self._replaced.add("")
            elif kind & _GONE:
                self._folders.pop(number, None)
            elif (folder := self._folders.get(number)) is not None:
                touched.add(folder)
                self._replaced.add(f"{folder}{name}/")
        self._touched = {each[: at + 1] for each in touched for at, letter in enumerate(each) if letter == "/"}

    def follow(self, fd: int, folder: str) -> bool:
        """Call it before reading the folder. True if it has been followed under this name since the last snapshot."""
        if not self.is_on:
            return False
        number = _libc.inotify_add_watch(self._fd, f"/proc/self/fd/{fd}".encode(), _CHANGES)
        known, self._folders[number] = self._folders.get(number), folder
        if known is None and (number < 0 or len(self._folders) > self._room or not _is_local(fd)):
            self.give_up()
        return known == folder and folder not in self._replaced

    def is_still(self, folder: str, version: object) -> bool:
        """For what bears on a folder and raises no event. Such a folder is looked at every time."""
        known, self._versions[folder] = self._versions.get(folder), version
        return known == version

    def is_quiet(self, folder: str) -> bool:
        return folder not in self._touched and folder not in self._replaced

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(BlockingIOError):
            # One read takes all that the kernel keeps by default, so a busy writer cannot hold a snapshot up.
            data, at = os.read(self._fd, 1 << 23) if self.is_on else b"", 0
            if len(data) > 1 << 22:
                yield -1, _LOST, ""
            while at < len(data):
                number, kind, _, size = _EVENT.unpack_from(data, at)
                at += _EVENT.size + size
                yield number, kind, os.fsdecode(data[at - size : at].rstrip(b"\0"))


def _is_local(fd: int) -> bool:
    status = (ctypes.c_ulong * 32)()
    return _libc.fstatfs(fd, status) == 0 and status[0] in _LOCAL
