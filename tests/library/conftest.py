import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.project import ROOT


@pytest.fixture
def example(project):
    """Gives the command in an example's header, as arguments for `subprocess`, in a copy of `examples/`."""
    shutil.copytree(ROOT / "examples", project.folder / "examples")

    def command(name):
        (line,) = re.findall(r"^\$ (.*)", (ROOT / "examples" / name).read_text(), re.MULTILINE)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = project.environment() | {"PATH": path}
        return {"args": ["bash", "-c", line], "cwd": project.folder, "env": environment, "text": True}

    return command
