"""What the sandbox adds to a step that runs a command."""

import asyncio
import time
from statistics import median

from benchmarks.rig import Figure, rigged
from tests.scripted_model import call, say

STEPS, ROUNDS = 20, 7


def sandbox():
    with rigged(tools=None) as rig:
        bare, confined = asyncio.run(_measure(rig))
    measured = f"{confined * 1000:.0f} ms, against {bare * 1000:.0f} ms outside it"
    return [Figure("a step that runs `echo` in the sandbox", measured, "none", True)]


async def _measure(rig):
    """The two take turns, and the first round only warms up."""
    times = {"auto": [], "sandbox": []}
    async with rig.project.client() as client:
        for _ in range(ROUNDS + 1):
            for approval, found in times.items():
                rig.model.script(*(call("shell", command=f"echo {n}") for n in range(STEPS)), say("Done."))
                started = time.perf_counter()
                turn = await client.start("Go.", approval=approval)
                assert (await client.result(turn.id)).answer == "Done."
                found.append((time.perf_counter() - started) / STEPS)
    return [median(found[1:]) for found in times.values()]
