"""The peer: pydantic-ai on Temporal with its defaults, and the same eager start that the others get."""

import asyncio
import os

from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow
from pydantic_ai.usage import UsageLimits
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from benchmarks.race.contestant import compete
    from benchmarks.race.peer_agent import agent


@workflow.defn
class Peer(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, task: str) -> str:
        return (await agent.run(task, usage_limits=UsageLimits(request_limit=None))).output


async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[PydanticAIPlugin()])
    async with Worker(client, task_queue="peer", workflows=[Peer]):
        await compete(
            lambda id, task, steps: client.execute_workflow(
                Peer.run, task, id=id, task_queue="peer", request_eager_start=True
            )
        )


if __name__ == "__main__":
    asyncio.run(main())
