"""perdure as shipped, with its event log, receipts and durable commits."""

import asyncio

import perdure
from benchmarks.race.contestant import compete


async def main():
    async with perdure.Client(worker=True) as client:

        async def run_turn(id, task, steps):
            await client.start(task, turn_id=id)
            return (await client.result(id)).answer

        await compete(run_turn)


asyncio.run(main())
