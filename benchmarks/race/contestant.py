"""A contestant's side of the race: one order on each line of stdin, and its time on stdout."""

import asyncio
import json
import os
import sys
import time
import uuid


async def compete(run_turn):
    times = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the SDK's core logs to stdout
    while line := await asyncio.to_thread(sys.stdin.readline):
        order = json.loads(line)
        ids = [uuid.uuid4().hex for _ in range(order["turns"])]
        waiting = iter(ids)

        async def lane(order=order, waiting=waiting):
            for id in waiting:
                assert await run_turn(id, order["task"], order["steps"]) == "Done."

        started, cpu = time.perf_counter(), time.process_time()
        await asyncio.gather(*(lane() for _ in range(order["at_once"])))
        spent = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}
        print(json.dumps({**spent, "id": ids[0]}), file=times, flush=True)
