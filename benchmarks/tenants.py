"""Whether one tenant's backlog holds up another, and how soon a long conversation is deleted."""

import asyncio
import time
from statistics import median

from benchmarks import scripts
from benchmarks.rig import Figure, rigged
from tests.scripted_model import say

WAITING, SLOTS, TURNS = 500, 4, 1_000


def fairness():
    with rigged(max_concurrent=SLOTS, max_pending_per_tenant=2 * WAITING) as rig:
        rig.model.respond = lambda request: time.sleep(1) or say("Done.")
        wait, length = asyncio.run(_time_newcomers(rig.project))
    work = f"a tenant's turn starts, while another has {WAITING} waiting"
    return [Figure(work, f"after {wait:.2f} s at worst", f"one turn's length, {length:.2f} s", wait <= length)]


def deletion():
    with rigged(max_pending=4 * TURNS, context_tokens=10**6) as rig:
        rig.model.respond = scripts.respond
        seconds = asyncio.run(_time_deletion(rig.project))
    return [Figure(f"deleting a conversation of {TURNS:,} turns", f"{seconds:.2f} s", "1 s", seconds <= 1)]


async def _time_newcomers(project):
    async with project.client() as client:
        busy, other, turns = client.tenant("busy"), client.tenant("other"), []
        for _ in range(10):
            while (await busy.status()).pending < WAITING:
                await busy.start("Go.")
            turns.append(await other.result((await other.start("Go.")).id))
    waits = [(turn.started_at - turn.created_at).total_seconds() for turn in turns]
    return max(waits), median((turn.ended_at - turn.started_at).total_seconds() for turn in turns)


async def _time_deletion(project):
    async with project.client() as client:
        for _ in range(TURNS):
            await client.result((await client.start(scripts.task(1), conversation_id="long")).id)
        started = time.perf_counter()
        await client.delete_conversation("long")
        return time.perf_counter() - started
