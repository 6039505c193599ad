"""One turn of thousands of steps with 4 KB results, through many compactions and two `kill -9`s."""

import argparse
import asyncio
import itertools
import json
import sys
import time
from statistics import median

import psutil

from benchmarks import scripts
from benchmarks.rig import Figure, report, rigged
from tests.project import kinds_of

SAMPLE = 0.1
"""The share of the steps that counts as the start, and as the end."""


async def measure(rig, steps):
    asked_at, memory, worker = {}, {}, rig.project.worker()

    doomed = (steps * 15 // 100, steps * 30 // 100)  # early, so that one process lives long enough to show a leak

    def respond(request):
        rig.model.requests.clear()
        step = scripts.step_of(request)
        if step not in asked_at and b'"tools":' in request.raw:
            asked_at[step], memory[step] = time.perf_counter(), psutil.Process(worker.pid).memory_info().rss / 1e6
            if step in doomed:  # in a model call: a kill inside the tool would rightly leave its outcome unknown
                worker.kill()
        return scripts.respond(request)

    rig.model.respond = respond
    async with rig.project.client(worker=False) as client:
        turn = await client.start(scripts.task(steps + 1, 4096), conversation_id="long", max_steps=0)
        for _ in doomed:
            await asyncio.to_thread(worker.wait, 600)
            worker = rig.project.spawn("worker")
        turn = await client.result(turn.id)
        compactions = (await kinds_of(client, turn)).count("compacted")
    exported = json.loads(rig.project.run("conversations", "export", "long").stdout)["messages"]
    numbers = [int(each["content"].split()[0]) for each in exported if each["role"] == "tool"]
    runs = [run async for run in (await rig.project.temporal()).list_workflows()]
    largest = max(run.raw_info.history_size_bytes for run in runs) / 1e6
    gaps = [later - earlier for earlier, later in itertools.pairwise(asked_at.values())]
    early, late = median(gaps[: int(steps * SAMPLE)]), median(gaps[-int(steps * SAMPLE) :])
    halfway, end = memory[steps // 2], memory[steps]
    return [
        Figure(
            f"a turn of {steps:,} steps, killed twice",
            f"{turn.status}; {compactions} compactions; {len(numbers):,} results in its export",
            "every result, once",
            turn.status == "completed" and compactions > 0 and numbers == list(range(1, steps + 1)),
        ),
        Figure("its largest history", f"{largest:.1f} MB, of {len(runs)} runs", "5 MB", 0 < largest <= 5),
        Figure(
            "its last steps against its first",
            f"{late / early:.2f} × ({late * 1000:.0f} ms, {early * 1000:.0f} ms)",
            "at most 1.3 ×",
            late <= 1.3 * early,
        ),
        Figure(
            "its worker's memory", f"{halfway:.0f} MB halfway, {end:.0f} MB at the end", "flat", end <= 1.1 * halfway
        ),
    ]


parser = argparse.ArgumentParser(prog="python -m benchmarks.long_turn", description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--short", action="store_true", help="low thresholds for compaction and continue-as-new")
options = parser.parse_args()
short = {"context_tokens": 10_000, "dynamic_config": ["limit.historyCount.suggestContinueAsNew=150"]}
with rigged(**short if options.short else {}) as rig:
    figures = asyncio.run(measure(rig, options.steps))
report(figures)
sys.exit(not (figures[0].met and figures[1].met))
