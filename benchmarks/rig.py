"""What every benchmark runs on: the tuned Temporal server, the scripted model and a scratch project."""

import math
import os
import platform
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.project import Project
from tests.scripted_model import ScriptedModel
from tests.servers import Postgres, Temporal, free_port, until

TOOLS = str(Path(__file__).with_name("tools.py"))
TOKEN = "for-the-benchmark-only"
HEADERS = {"authorization": f"Bearer {TOKEN}"}


@dataclass
class Rig:
    project: Project
    temporal: Temporal
    model: ScriptedModel
    postgres: Postgres | None

    def serve(self, *flags, **changes):
        """A `perdure serve` process that is ready, with its address in `url`."""
        port = free_port()
        process = self.project.spawn("serve", f"--port={port}", *flags, **changes)
        until(lambda: "ready" in process.log.read_text())
        process.url = f"http://127.0.0.1:{port}"
        return process


@contextmanager
def rigged(*, postgres=False, dynamic_config=(), **settings):
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-bench-")))
        temporal = stack.enter_context(Temporal(root / "temporal", dynamic_config=dynamic_config))
        database = stack.enter_context(Postgres(root / "postgres")) if postgres else None
        model = stack.enter_context(ScriptedModel())
        project = Project(root, temporal, model.url)
        stack.callback(project.close)
        project.values |= {"tools": TOOLS, "token": TOKEN, "database_url": database and database.new_database()}
        project.values |= settings
        yield Rig(project, temporal, model, database)


@dataclass
class Figure:
    """One measurement beside its target."""

    work: str
    measured: str
    target: str
    met: bool


def report(figures):
    memory = psutil.virtual_memory().total / 2**30
    print(f"\n{os.cpu_count()} cores, {memory:.0f} GiB, {platform.machine()}, Python {platform.python_version()}\n")
    print("| work | measured | target | met |\n|---|---|---|---|")
    for each in figures:
        print(f"| {each.work} | {each.measured} | {each.target} | {'yes' if each.met else '**no**'} |")


def percentile(values, share):
    return sorted(values)[math.ceil(len(values) * share) - 1]
