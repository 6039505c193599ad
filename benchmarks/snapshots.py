"""What snapshots add to a step. `REPOSITORY` names a checkout to copy; the default is this Python's packages."""

import asyncio
import itertools
import os
import shutil
import sysconfig
import time
from pathlib import Path
from statistics import median

from benchmarks.rig import Figure, rigged
from tests.scripted_model import call, say
from tests.snapshots.folders import git

SOURCE = Path(os.environ.get("REPOSITORY") or sysconfig.get_path("purelib"))
LARGE, EDITS, ROUNDS = 100_000, 200, 5
MARK = "an edit of the benchmark"


def snapshots():
    figures = []
    for at_least in (0, LARGE):
        with rigged(tools=None, max_steps=2 * EDITS) as rig:
            count, sample = _fill(rig.project.folder, at_least)
            found = asyncio.run(_measure(rig, sample))
        for work, (value, unit, target) in found.items():
            target = None if at_least else target
            wanted = "none" if target is None else f"at most {target} {unit}"
            measured = f"{round(value, None if unit == 'ms' else 1)} {unit}"
            figures.append(Figure(f"{count:,} files: {work}", measured, wanted, target is None or value <= target))
    return figures


def _fill(folder, at_least):
    """Commit the source, and then variants of its small files up to that many. Gives the count, and files to edit."""
    ignore = shutil.ignore_patterns(".git", "__pycache__")
    shutil.copytree(SOURCE, folder, symlinks=True, ignore=ignore, dirs_exist_ok=True)
    git(folder, "init", "-q")
    names = git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    small = {name: path.read_bytes() for name in names if (path := folder / name).is_file() and not path.is_symlink()}
    small = {name: data for name, data in small.items() if len(data) < 50_000 and data.isascii() and b"\0" not in data}
    variants = ((number, name) for number in itertools.count() for name in small)
    for number, name in itertools.islice(variants, max(at_least - len(names), 0)):
        (path := folder / f"variant-{number}" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(small[name] + b"%d\n" % number)
    sample = [name for name in small if ".env" not in name][:: len(small) // EDITS][:EDITS]
    for name in sample:
        (folder / name).write_bytes(small[name] + f"\n{MARK}\n".encode())
    git(folder, "add", "--all")
    git(folder, "-c", "gc.auto=0", "commit", "-qm", "First")
    return max(len(names), at_least), sample


async def _measure(rig, sample):
    project = rig.project
    without = {"snapshots": False, "home": project.root / "without", "task_queue": "without"}
    async with project.client() as on, project.client(**without) as off:

        async def times(client, steps, edits=True):
            """Of each step, from one request of the model to the next."""
            replies, asked = iter([*steps, say("Done.")]), []
            rig.model.respond = lambda _: asked.append(time.perf_counter()) or next(replies)
            turn = await client.result((await client.start("Go.")).id)
            changed = (await client.diff(turn.id, patches=False)).files
            assert turn.answer == "Done." and len(changed) == len(steps) * (client is on and edits), turn
            return [after - before for before, after in itertools.pairwise(asked)]

        async def added(step, edits=True):
            """The two take turns, on the same files."""
            found = {on: [], off: []}
            for _, client in itertools.product(range(ROUNDS), found):
                found[client] += (await times(client, [step(name) for name in sample[:9]], edits))[1:]
            return (median(found[on]) - median(found[off])) * 1000

        def edit(name):
            return call("edit_file", path=name, old=MARK, new=f"{os.urandom(8).hex()}\n{MARK}")

        reading = await added(lambda name: call("read_file", path=name), edits=False)
        assert not (project.home / "snapshots").exists()
        [first], base = await times(on, [edit(sample[0])]), _size(project.home / "snapshots")
        await times(on, [*map(edit, sample)])
        grown = _size(project.home / "snapshots") - base
        command = await added(lambda name: call("shell", command=f"echo more >> '{name}'"))
        return {
            "the step with the first snapshot": (first, "s", None),
            "the first snapshot on disk": (base, "MB", None),
            "added to a step that reads, which takes no snapshot": (reading, "ms", None),
            "added to a step that edits one file with `edit_file`": (await added(edit), "ms", 100),
            "added to a step that edits one file with `shell`": (command, "ms", 100),
            f"{EDITS} edits on disk": (grown, "MB", 5),
        }


def _size(folder):
    return sum(path.stat().st_blocks for path in folder.rglob("*")) * 512 / 1e6
