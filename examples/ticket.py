"""A turn as one step of a team's own workflow, in the team's own worker.

It needs TEMPORAL_ADDRESS, such as localhost:7233 from `temporal server start-dev`, and PERDURE_MODEL.

$ python examples/ticket.py
"""

import asyncio
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker

import perdure
from perdure.workflows import Turn, TurnInput


@perdure.tool(read_only=True)
def track(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse on Monday."


@activity.defn
async def send_reply(text: str) -> None:
    print("Reply:", text)


@workflow.defn
class Ticket:
    @workflow.run
    async def run(self, question: str) -> None:
        outcome = await workflow.execute_child_workflow(
            Turn.run,
            TurnInput(message=question, max_steps=10),
            id=f"{workflow.info().workflow_id}-draft",
            # Cancelling a turn is a stop, which keeps its work. The default would terminate it.
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
        answer = outcome.answer if outcome.end_reason == "completed" else None
        reply = answer or "A colleague will be in touch."
        await workflow.execute_activity(send_reply, reply, start_to_close_timeout=timedelta(seconds=30))


async def main() -> None:
    config = ClientConfig.load_client_connect_config()
    config["plugins"] = [perdure.Plugin(tools=[track])]
    client = await Client.connect(**config)
    async with Worker(client, task_queue="support", workflows=[Ticket], activities=[send_reply]):
        await client.execute_workflow(
            Ticket.run, "Where is order A-17?", id=f"ticket-{uuid.uuid4()}", task_queue="support"
        )


if __name__ == "__main__":
    asyncio.run(main())
