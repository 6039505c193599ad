"""The floor: a bare workflow with as many empty activities as the turn has, and every speed-up that perdure uses."""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks.race.contestant import compete


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn(sandboxed=False)
class Bare:
    @workflow.run
    async def run(self, steps: int) -> str:
        for _ in range(2 * steps - 1):
            await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(minutes=1))
        return "Done."


async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(client, task_queue="floor", workflows=[Bare], activities=[nothing]):
        await compete(
            lambda id, task, steps: client.execute_workflow(
                Bare.run, steps, id=id, task_queue="floor", request_eager_start=True
            )
        )


if __name__ == "__main__":
    asyncio.run(main())
