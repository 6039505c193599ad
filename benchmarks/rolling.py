"""A rolling restart of three workers on PostgreSQL, under turns whose tools take a minute."""

import asyncio
import itertools
import time
from collections import Counter

from benchmarks.rig import Figure, report, rigged
from tests.project import log_of
from tests.scripted_model import call, say

USERS, WORKERS, TOOL_SECONDS = 24, 3, 60


async def measure(rig):
    names, turns, rolling = itertools.count(), [], True

    def respond(request):
        name = f"call-{next(names)}"
        if request.messages[-1]["role"] == "tool":
            return say("Done, in a few slow words.", delay=0.5)
        if request.messages[-1]["content"] == "shell":
            return call("shell", command=f"echo {name} >> ledger; sleep {TOOL_SECONDS}")
        return call("slow", name=name, seconds=TOOL_SECONDS)

    async def user(n):
        await asyncio.sleep(n * TOOL_SECONDS / USERS / 2)
        while rolling:
            turns.append(await client.result((await client.start("shell" if n % 2 else "python")).id))

    rig.model.respond = respond
    workers = [rig.project.worker() for _ in range(WORKERS)]
    async with rig.project.client(worker=False) as client, asyncio.timeout(900):
        users = asyncio.gather(*map(user, range(USERS)))
        await asyncio.sleep(TOOL_SECONDS / 2)
        started = time.monotonic()
        for old in workers:
            await asyncio.to_thread(rig.project.worker)
            old.terminate()
            assert await asyncio.to_thread(old.wait) == 0
        seconds, rolling = time.monotonic() - started, False
        await users
        results = [event for turn in turns for event in await log_of(client, turn) if event.type == "TOOL_CALL_RESULT"]
    failed = sum(turn.status != "completed" for turn in turns)
    unknown = sum(event.metadata["outcome"] != "ok" for event in results)
    twice = sum(count > 1 for count in Counter((rig.project.folder / "ledger").read_text().split()).values())
    return [
        Figure(
            f"a rolling restart of {WORKERS} workers, with tools of {TOOL_SECONDS} s",
            f"{len(turns)} turns, {failed} failed, {unknown} outcomes unknown, {twice} run twice, in {seconds:.0f} s",
            "0, 0, 0",
            failed == unknown == twice == 0,
        )
    ]


with rigged(postgres=True, builtin_tools="all") as rig:
    report(asyncio.run(measure(rig)))
