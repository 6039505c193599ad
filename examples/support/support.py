"""A support desk: triage, a question to the customer, and a refund that waits for an operator and for the bank.

$ python examples/support/support.py
"""

import asyncio
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

import perdure

DAY = 86_400


@dataclass
class Shop:
    orders: dict[str, int] = field(default_factory=lambda: {"A-17": 4_500, "B-2": 25_000})
    transfers: dict[str, int] = field(default_factory=dict)
    """What the bank has been asked to pay, by reference."""


class Verdict(BaseModel):
    outcome: Literal["refunded", "declined"]
    reply: str


@perdure.tool(read_only=True)
def find_order(order: str, context: perdure.ToolContext[Shop]) -> str:
    """Say what an order cost."""
    if order not in context.deps.orders:
        raise perdure.ToolError(f"There is no order {order}. Ask the customer for its number.")
    return f"Order {order} cost {context.deps.orders[order]} cents."


def over_100_dollars(arguments: dict[str, Any], context: perdure.ToolContext[Shop]) -> Literal["auto", "operator"]:
    return "operator" if arguments["cents"] > 10_000 else "auto"


@perdure.tool(approval=over_100_dollars, approval_timeout=3 * DAY)
def refund(order: str, cents: int, context: perdure.ToolContext[Shop]) -> str:
    """Pay money back for an order."""
    if not 0 < cents <= context.deps.orders.get(order, 0):
        raise perdure.ToolError("That is not within the order's price.")
    context.deps.transfers[context.idempotency_key] = cents
    # The bank calls back with this reference, which is the wait's key.
    raise perdure.Wait(f"The bank is paying {cents} cents.", timeout=5 * DAY)


refunds = perdure.Agent("refunds", description="Pays a refund.", system_prompt="Refund as asked.", tools=[refund])
triage = perdure.Agent(
    "triage",
    system_prompt="You handle complaints. Look at any photo, find the order, and have broken goods refunded.",
    tools=[find_order, "ask_user"],
    output=Verdict,
    delegates=[refunds],
)


async def main(photos: list[str]) -> None:
    """Play the customer, the operator and the bank from one terminal."""
    async with perdure.Client(agents=[triage], deps=Shop()) as client:
        turn = await client.start("My kettle came broken.", agent=triage, attachments=photos)
        while (turn := await client.turn(turn.id, wait=DAY)).status == "waiting":
            for approval in turn.approvals:
                said = await asyncio.to_thread(input, f"Allow {approval.tool} {approval.arguments}? ")
                await (client.approve if said == "y" else client.deny)(turn.id, approval.id, by="the operator")
            for question in turn.questions:
                await client.answer(turn.id, question.key, await asyncio.to_thread(input, f"{question.prompt} "))
        print(turn.output or turn.error)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
