"""Only tested versions of the embedded programs run, and a home keeps a Temporal that can open its database."""

import json
import os
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from perdure.embedded import Parts, find_program, model, programs, temporal, temporal_argv
from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME moves the cache")

OLLAMA = "Warning: could not connect to a running Ollama instance\nWarning: client version is {}"
TEMPORAL = "temporal version 0.0.0-DEV (Server {}, UI 2.49.1)"


def stand_in(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{version}'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """What conda-forge is asked for, on a machine with an empty cache and only `tmp_path` on PATH."""
    asked = []

    def download(source, package, prefix):
        asked.append(package)
        Path(prefix).mkdir()

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "download", download)
    return asked


def test_a_tested_version_on_the_path_is_used_unless_a_setting_names_another(tmp_path, installs):
    on_path = stand_in(tmp_path / "ollama", OLLAMA.format("0.24.3"))
    chosen = stand_in(tmp_path / "chosen", OLLAMA.format("0.20.0"))

    assert find_program("ollama", "ollama") == on_path
    assert find_program("ollama", "ollama", chosen) == chosen
    assert not installs


@pytest.mark.parametrize("version", [OLLAMA.format("0.40.18"), OLLAMA.format("0.9.6"), "usage: ollama"])
def test_an_untested_version_on_the_path_or_in_the_cache_is_passed_over(tmp_path, installs, version):
    stand_in(tmp_path / "ollama", version)
    stand_in(programs.cache() / "programs/ollama/bin/ollama", version)
    (programs.cache() / "programs/ollama/.complete").touch()

    found = [find_program("ollama", "ollama") for _ in range(2)]

    assert found == [programs.cache() / "programs/ollama-0.24/bin/ollama"] * 2
    assert installs == ["ollama >=0.24,<0.25 cpu*"]


def test_a_chosen_ollama_that_cannot_import_is_refused_before_the_download(tmp_path, installs, monkeypatch):
    """Ollama's notes for 0.34.1 say that it no longer converts or quantises safetensors to GGUF."""
    monkeypatch.setattr(model, "_download", lambda repository: pytest.fail("the weights were downloaded"))
    settings = Settings(ollama_binary=stand_in(tmp_path / "chosen", OLLAMA.format("0.34.1")))

    with pytest.raises(SettingsError, match="Remove PERDURE_OLLAMA_BINARY"):
        model.serve(settings, lambda name, recipe: [])


def test_a_home_keeps_the_temporal_that_made_its_database(tmp_path, installs):
    """Temporal's docs warn that a `--db-filename` database may not be compatible with newer versions."""
    old = stand_in(tmp_path / "temporal", TEMPORAL.format("1.28.1"))
    (tmp_path / "temporal.db").touch()
    assert temporal.choose(tmp_path, None) == old
    temporal.record_maker(tmp_path, old)
    assert temporal.choose(tmp_path, None) == old

    upgraded = stand_in(old, TEMPORAL.format("1.31.0"))
    for setting in (None, upgraded):
        with pytest.raises(SettingsError, match=r"whose --version shows Server 1\.28"):
            temporal.choose(tmp_path, setting)
    kept = stand_in(tmp_path / "kept", TEMPORAL.format("1.28.2"))
    assert temporal.choose(tmp_path, kept) == kept

    (tmp_path / "temporal.db").unlink()
    assert temporal.choose(tmp_path, None) == upgraded
    assert not installs


def test_an_upgrade_of_temporal_on_the_path_strands_no_home(tmp_path, installs):
    (tmp_path / "temporal.db").touch()
    temporal.record_maker(tmp_path, stand_in(tmp_path / "temporal", TEMPORAL.format("1.31.0")))
    stand_in(tmp_path / "temporal", TEMPORAL.format("1.35.0"))

    assert temporal.choose(tmp_path, None) == programs.cache() / "programs/temporalio-cli-1.31/bin/temporal"
    assert installs == ["temporalio-cli >=1.7,<1.8"]


async def test_the_real_server_is_recorded_and_takes_the_pragma_that_flushes_a_macs_drive(tmp_path):
    with closing(Parts(Settings(home=tmp_path))) as parts:
        await parts.temporal()

    assert json.loads((tmp_path / "embedded/temporal.json").read_text()) == {"server": "1.31"}
    assert "--sqlite-pragma=fullfsync=ON" in temporal_argv(tmp_path, tmp_path, 1)


def test_a_library_with_another_hash_is_not_installed(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "py_rattler-0.30.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rattler.py", "")
    for name, value in {"XDG_CACHE_HOME": tmp_path, "PATH": tmp_path, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PIP_NO_INDEX", "1")

    with pytest.raises(Unavailable, match="DO NOT MATCH THE HASHES"):
        find_program("temporalio-cli", "temporal")
    assert not list(tmp_path.glob("perdure/libraries/*/*"))


def test_with_neither_pip_nor_uv_the_first_download_says_what_to_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pip", None)

    with pytest.raises(Unavailable, match="-m ensurepip"):
        find_program("temporalio-cli", "temporal")


@pytest.mark.long
def test_processes_that_install_at_once_download_once_even_over_an_interrupted_install(tmp_path):
    leftover = tmp_path / "perdure/programs/temporalio-cli-1.31/bin/temporal"
    leftover.parent.mkdir(parents=True)
    leftover.write_text("half of a program")
    code = "from perdure.embedded import find_program; print(find_program('temporalio-cli', 'temporal'))"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    installers = [subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) for _ in range(2)]
    found, said = zip(*(each.communicate() for each in installers), strict=True)

    assert found == (f"{leftover}\n",) * 2
    assert [each.returncode for each in installers] == [0, 0]
    assert "".join(said).count("Downloading") == 1
    assert "temporal version" in subprocess.check_output([leftover, "--version"], text=True)
