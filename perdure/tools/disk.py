"""Changing a file so that nothing but its bytes changes, and nobody else's change is lost."""

import asyncio
import errno
import fcntl
import os
import shutil
import stat
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from perdure.tools.base import ToolError

LOCK_SECONDS = 30


def regular(real: Path, path: str) -> os.stat_result:
    """Refuse anything but a regular file: to open a FIFO or a device may block for ever."""
    status = real.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{path} is a folder. list_files shows what is in it.")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file.")
    return status


@asynccontextmanager
async def locked(real: Path) -> AsyncIterator[None]:
    """Take turns with every worker, whatever its home. The lock is on the folder, since the file gets replaced."""
    folder = os.open(real.parent, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + LOCK_SECONDS
    try:
        while not _try_lock(folder):
            if time.monotonic() > deadline:
                raise ToolError(f"Another process has locked {real.parent}, so nothing was done. Try again later.")
            await asyncio.sleep(0.005)
        yield
    finally:
        os.close(folder)


def save(real: Path, path: str, data: bytes) -> None:
    """Write atomically, unless a new file could not have the old one's links, owner or mount."""
    before = regular(real, path) if os.path.lexists(real) else None
    if before and not (os.access(real, os.W_OK) and before.st_mode & 0o222):
        raise ToolError(f"{path} is read-only.")
    if before and before.st_nlink > 1:
        return _overwrite(real, data)
    try:
        _swap(real, data, before)
    except OSError as error:
        if not (before and error.errno in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS)):
            raise
        _overwrite(real, data)
    return None


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # A file system with no such locks must still be writable.
    return True


def _swap(real: Path, data: bytes, before: os.stat_result | None) -> None:
    draft = real.with_name(f".perdure-{uuid.uuid4().hex}")
    try:
        draft.touch(0o600 if before else 0o666, exist_ok=False)
        _overwrite(draft, data)
        if before:
            os.chown(draft, before.st_uid, before.st_gid)
            shutil.copystat(real, draft)  # the mode, and extended attributes such as an ACL
            os.utime(draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _overwrite(real: Path, data: bytes) -> None:
    with real.open("r+b") as file:
        # What makes the file longer goes first, so that a full disk leaves the old bytes as they were.
        size = file.seek(0, os.SEEK_END)
        file.write(data[size:])
        file.seek(0)
        file.write(data[:size])
        file.truncate(len(data))
        file.flush()
        os.fsync(file.fileno())
