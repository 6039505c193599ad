"""An undo or an apply that is killed at any moment is finished by running it again."""

import asyncio
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest

import perdure
from perdure.snapshots import disk
from tests.project import eventually, settled
from tests.scripted_model import call, say
from tests.snapshots.folders import LINES, job, tree, write

KILLS = int(os.environ.get("KILLS", 4))
FILES = {"a": LINES, "gone": "1", "to-folder": "2", "to-file/inner": "3", "to-link": "4", "mode": "5"}
CHANGE = """
sed -i 's/line 3/job/' a; rm -r gone to-*; chmod 700 mode; ln -s a to-link; echo 6 > to-file
mkdir -p to-folder/deep; echo 7 > to-folder/deep/new
"""
WRITES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod", "subprocess.Popen")

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["perdure.client", __name__])


def act(settings, verb, turn_id, moment):
    """It dies just before its write of that number, if it gets so far."""
    writes = itertools.count()

    def maybe_die(event, _):
        if event in WRITES and next(writes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with perdure.Client(settings, worker=False) as client:
            sys.addaudithook(maybe_die)
            await getattr(client, verb)(turn_id)

    asyncio.run(main())


async def is_killed(*arguments):
    process = processes.Process(target=act, args=arguments)
    process.start()
    await asyncio.to_thread(process.join)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


@pytest.mark.parametrize("verb", ["undo", "apply"])
async def test_running_it_again_finishes_it(project, client, model, verb):
    async def prepared(name):
        write(root := project.folder / name, FILES)
        turn = await job(client, model, CHANGE, workspace=name, isolated=verb == "apply")
        (root / "a").write_text((root / "a").read_text() + "the user's\n")
        return root, turn

    undisturbed, turn = await prepared("undisturbed")
    assert len((await getattr(client, verb)(turn.id)).files) == 8

    killed = 0
    for moment in random.sample(range(40), KILLS):
        root, turn = await prepared(str(moment))
        killed += await is_killed(project.settings(), verb, turn.id, moment)
        await getattr(client, verb)(turn.id)
        assert tree(root) == tree(undisturbed), f"killed at {moment}"
    assert killed


async def test_what_the_user_writes_between_a_commands_end_and_its_pick_up_is_kept(project, model):
    write(project.folder, {"theirs": "old", "mine": "old"})
    command = "touch begun; until [ -e ../go ]; do sleep 0.05; done; rm begun; echo new > theirs"
    model.script(call("shell", command=command), say("Done."))
    worker = project.worker()
    async with project.client(worker=False) as client:
        turn = await client.start("Go.")
        await eventually((project.folder / "begun").exists)
        worker.kill()
        (project.root / "go").touch()
        [status] = await eventually(lambda: [*project.home.glob("commands/*/status")])
        await eventually(lambda: time.time() > status.stat().st_mtime + 1.1)
        write(project.folder, {"mine": "new", "notes": "new"})

    async with project.client() as client:
        diff = await client.undo((await settled(client, turn)).id)

    found = {path.name: path.read_text() for path in project.folder.iterdir()}
    assert found == {"theirs": "old", "mine": "new", "notes": "new"} and "mine, notes" in diff.gaps[0]


async def test_steps_taken_after_an_undo_was_cut_short_are_left_to_the_next(project, client, model, monkeypatch):
    model.script(*(call("shell", command=f"touch {name}") for name in "ab"), say("Done."))
    turn = await settled(client, await client.start("Go.", approval="ask"))
    turn = await settled(client, await client.approve(turn.id, turn.approvals[0].id))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(disk, "write", lambda *args, **options: 1 / 0)
        await client.undo(turn.id)
    await settled(client, await client.approve(turn.id, turn.approvals[0].id))

    finished = await client.undo(turn.id)
    assert finished.undone == [1] and "Run it again" in finished.gaps[0] and [*tree(project.folder)] == ["b"]
    assert (await client.undo(turn.id)).undone == [1, 2] and not tree(project.folder)
