"""Finding a program at a tested version: in a setting, in the user's cache, on PATH, or else from conda-forge."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from perdure.errors import NotFound, SettingsError, Unavailable
from perdure.text import digest, headline

NOT_FOUND = 2
"""The exit code of the downloader when there is no such thing."""
_FILLED = ".complete"


class Tested(NamedTuple):
    """The releases of a program that perdure is tested with."""

    series: str
    """The first two numbers of the version that `--version` prints."""
    pattern: str
    """Finds that version in what it prints."""
    constraint: str
    """Selects those releases on conda-forge."""


TESTED = {
    # The server in the CLI decides the database's schema, and some builds of the CLI call themselves 0.0.0.
    "temporal": Tested("1.31", r"Server (\d+\.\d+\.\d+)", ">=1.7,<1.8"),
    "ollama": Tested("0.24", r"version is (\d+\.\d+\.\d+)", ">=0.24,<0.25 cpu*"),
}


def find_program(package: str, program: str, setting: Path | None = None) -> Path:
    """Find `program`, or install the conda-forge `package` that has it. Only a setting can choose an untested one."""
    if setting:
        if not (setting.is_file() and os.access(setting, os.X_OK)):
            raise SettingsError(f"{setting} is not a program that can be run. Correct or remove {program}_binary.")
        return setting
    tested = TESTED.get(program)
    prefix = cache() / "programs" / (f"{package}-{tested.series}" if tested else package)
    if not (tested and is_filled(prefix)):
        for path in installed(package, program):
            if not tested or series_of(program, path) == tested.series:
                return path
    try:
        with once(prefix) as needed:
            if needed:
                shutil.rmtree(prefix, ignore_errors=True)
                download("conda", f"{package} {tested.constraint}" if tested else package, str(prefix))
    except (OSError, NotFound, Unavailable) as error:
        which = f"a {program} whose --version shows {tested.series}" if tested else program
        raise Unavailable(
            f"Cannot install {program} from conda-forge into {prefix}: {headline(str(error), 300)}\n"
            f"Check the network and run this again, or install {which} yourself and put it on PATH."
        ) from None
    return prefix / "bin" / program


def installed(package: str, program: str) -> list[Path]:
    """List the copies of `program` that are here, of any version: the one on PATH, then those in the cache."""
    on_path = [Path(found).absolute()] if (found := shutil.which(program)) else []
    prefixes = sorted(cache().glob(f"programs/{package}*"))
    return on_path + [prefix / "bin" / program for prefix in prefixes if is_filled(prefix)]


def version_of(program: str, path: Path) -> tuple[int, ...]:
    """Ask a `temporal` or an `ollama` for its version. The tuple is empty if it does not say."""
    # Ollama would also ask the user's own server, which may be far away and of another version. None has port 0.
    environment = os.environ | {"OLLAMA_HOST": "127.0.0.1:0"}
    try:
        done = subprocess.run(
            [path, "--version"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    found = re.search(TESTED[program].pattern, (done.stdout + done.stderr).decode(errors="replace"))
    return tuple(map(int, found[1].split("."))) if found else ()


def series_of(program: str, path: Path) -> str:
    """Give the first two numbers of the program's version, as in `1.31`, or nothing if it does not say."""
    return ".".join(map(str, version_of(program, path)[:2]))


def cache() -> Path:
    return platformdirs.user_cache_path("perdure")


@contextmanager
def once(folder: Path) -> Iterator[bool]:
    """Say whether `folder` still has to be filled. One process fills it at a time, and only a finished job counts."""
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


def announce(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def download(source: Literal["conda", "hub"], *arguments: str) -> str:
    """Run `downloader.py`, and give its result. It is a process, since the user's program may have other versions."""
    path = os.pathsep.join(filter(None, [str(_libraries_for(source)), os.environ.get("PYTHONPATH")]))
    command, pipe = [sys.executable, "-P", "-m", "perdure.embedded.downloader", source, *arguments], subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdin=pipe, stdout=pipe) as process:
        assert process.stdout
        said = os.fsdecode(process.stdout.read()).strip()
        code = process.wait()
    if code:
        raise (NotFound if code == NOT_FOUND else Unavailable)(said or f"the download ended with code {code}")
    return said


def _libraries_for(source: str) -> Path:
    """Install the downloader's libraries into the cache, at their pinned hashes. pip's or uv's own settings hold."""
    requirements = Path(__file__).with_name("requirements") / f"{source}.txt"
    folder = cache() / "libraries" / f"{source}-{digest(requirements.read_text())[:8]}"
    with once(folder) as needed:
        if not needed:
            return folder
        if importlib.util.find_spec("pip"):
            command = [sys.executable, "-P", "-m", "pip", "install", "--no-user", "--disable-pip-version-check"]
        elif uv := shutil.which("uv"):
            command = [uv, "pip", "install", "--python", sys.executable]
        else:
            raise Unavailable(f"The first download needs pip or uv. Run: {sys.executable} -m ensurepip")
        announce(f"Installing what downloads {'programs' if source == 'conda' else 'the model'} (once).")
        shutil.rmtree(folder, ignore_errors=True)
        command += ["--quiet", "--no-deps", "--only-binary=:all:", "--require-hashes"]
        command += ["--requirement", str(requirements), "--target", str(folder)]
        environment = os.environ | {"PIP_REQUIRE_VIRTUALENV": "0"}
        done = subprocess.run(command, cwd=folder.parent, env=environment, input=b"", capture_output=True)
        if done.returncode:
            raise Unavailable(re.sub("(?m)^WARNING.*", "", done.stderr.decode(errors="replace")))
    return folder
