"""Finding a program: in a setting, on PATH, in the user's cache, or else from conda-forge."""

import asyncio
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import platformdirs

from perdure.errors import SettingsError, Unavailable
from perdure.text import headline

_T = TypeVar("_T")
_FILLED = ".complete"


def find_program(package: str, program: str, setting: Path | None = None) -> Path:
    """The path of `program`. `package` is the conda-forge package that has it, with a version or build if need be."""
    if setting:
        if not (setting.is_file() and os.access(setting, os.X_OK)):
            raise SettingsError(f"{setting} is not a program that can be run. Correct or remove {program}_binary.")
        return setting
    if found := shutil.which(program):
        return Path(found).absolute()
    prefix = cache() / "programs" / re.split("[^a-z0-9_-]", package)[0]
    try:
        with once(prefix) as needed:
            if needed:
                shutil.rmtree(prefix, ignore_errors=True)
                # In a thread, since the caller's may be running an event loop.
                in_thread(lambda: asyncio.run(_install(package, prefix))).result()
    except Exception as error:  # py-rattler's errors share no base class
        raise Unavailable(
            f"Cannot install {program} from conda-forge into {prefix}: {headline(str(error), 300)}\n"
            f"Check the network and run this again, or install {program} yourself and put it on PATH."
        ) from None
    return prefix / "bin" / program


def cache() -> Path:
    return platformdirs.user_cache_path("perdure")


@contextmanager
def once(folder: Path) -> Iterator[bool]:
    """Whether `folder` still has to be filled. One process fills it at a time, and only a finished job counts."""
    if is_filled(folder):
        yield False
        return
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        yield not is_filled(folder)
        (folder / _FILLED).touch()


def is_filled(folder: Path) -> bool:
    return (folder / _FILLED).exists()


def in_thread(job: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's thread, this one does not make Ctrl-C wait for a download."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def announce(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


async def _install(package: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    size = sum(record.size or 0 for record in records)
    announce(f"Downloading {prefix.name} from conda-forge ({size / 1e6:.0f} MB, once).")
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
    # The Rust thread that gave us the result is still inside Python for a moment. An exit now would abort the process.
    await asyncio.sleep(0.5)
