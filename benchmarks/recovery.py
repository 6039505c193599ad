"""How soon a stop takes hold, and how soon work goes on after `kill -9` or SIGTERM."""

import asyncio
import itertools
import random
import threading
import time

from benchmarks.rig import Figure, percentile, report, rigged
from tests.project import eventually, first, is_gone
from tests.scripted_model import call, say

GRACE = 2
STOPS, KILLS, DRAINS = 60, 8, 8


async def stops(rig, client):
    """By the bare signal, which is the slower way: the worker has to end the turn."""
    worker, temporal = rig.project.worker(), await rig.project.temporal()
    pid_file, ended, gone = rig.project.folder / "pid", [], []
    for n in range(STOPS):
        pid_file.write_text("")
        talks = say("So far", hold=threading.Event())
        rig.model.script(call("shell", command="echo $$ > pid; echo begun; exec sleep 60") if n % 2 else talks)
        turn = await client.start("Go.")
        await first(client, turn, "tool_progress" if n % 2 else "TEXT_MESSAGE_CONTENT")
        started = time.perf_counter()
        await temporal.get_workflow_handle(turn.id).signal("stop")
        assert (await client.result(turn.id)).status == "stopped"
        ended.append(time.perf_counter() - started)
        if n % 2:
            await eventually(lambda: is_gone(int(pid_file.read_text())))
            gone.append(time.perf_counter() - started)
    worker.kill()
    p95 = percentile(ended, 0.95)
    return [
        Figure("stop to the saved, ended turn", f"{p95 * 1000:.0f} ms at the 95th percentile", "250 ms", p95 <= 0.25),
        Figure("stop to the command gone", f"{max(gone) * 1000:.0f} ms at worst", "1 s", max(gone) <= 1),
    ]


async def handovers(rig, client, signal, times):
    """Seconds from the signal until a second worker asks the model: in mid-reply, and in a run of quick steps."""
    chance, found = random.Random(1), []
    worker = rig.project.worker(headers={"x-worker": "0"})
    for n in range(1, times + 1):
        steps = itertools.count()
        rig.model.respond = lambda request, n=n, steps=steps: (
            call("fetch", n=next(steps), size=16) if n % 2 else say("So far", hold=threading.Event())
        )
        turn = await client.start("Go.", max_steps=0)
        await first(client, turn, "TOOL_CALL_START" if n % 2 else "TEXT_MESSAGE_CONTENT")
        second = await asyncio.to_thread(rig.project.worker, headers={"x-worker": str(n)})
        await asyncio.sleep(chance.uniform(0, 2.5))
        assert rig.model.requests[-1].headers["x-worker"] == str(n - 1), "the turn moved before the signal"
        started = time.perf_counter()
        getattr(worker, signal)()
        await eventually(lambda n=n: rig.model.requests[-1].headers["x-worker"] == str(n))
        found.append(time.perf_counter() - started)
        await client.stop(turn.id)
        await asyncio.to_thread(worker.wait)
        worker = second
    worker.kill()
    return max(found)


async def measure(rig):
    async with rig.project.client(worker=False) as client:
        figures = await stops(rig, client)
        killed = await handovers(rig, client, "kill", KILLS)
        drained = await handovers(rig, client, "terminate", DRAINS)
    return [
        *figures,
        Figure("`kill -9` to work going on", f"{killed:.1f} s at worst", "3 s", killed <= 3),
        Figure(
            "SIGTERM to work going on",
            f"{drained:.1f} s at worst, with a grace of {GRACE} s",
            "the grace + 2 s",
            drained <= GRACE + 2,
        ),
    ]


with rigged(builtin_tools="all", shutdown_grace=GRACE) as rig:
    report(asyncio.run(measure(rig)))
