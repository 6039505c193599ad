"""A support agent that can refund an order, once an operator has agreed.

$ python examples/refund.py
"""

import asyncio

import perdure

payments: dict[str, str] = {}
"""Stands in for a payment API, which pays once for each idempotency key."""


@perdure.tool(idempotent=True, approval="operator")
def refund(order: str, cents: int, context: perdure.ToolContext) -> str:
    """Refund an order, or part of it, to the customer."""
    # The customer is not an argument, so nobody can talk the model into paying someone else.
    customer = context.metadata["customer"]
    return payments.setdefault(context.idempotency_key, f"Paid {cents} cents to {customer} for order {order}.")


async def main() -> None:
    async with perdure.Client(tools=[refund]) as client:
        turn = await client.start("Order A-17 arrived broken. Refund its 1250 cents.", metadata={"customer": "ada"})
        while (turn := await client.turn(turn.id, wait=60)).status in ("queued", "running", "waiting"):
            for approval in turn.approvals:
                if await asyncio.to_thread(input, f"Allow {approval.tool} {approval.arguments}? [y/n] ") == "y":
                    await client.approve(turn.id, approval.id)
                else:
                    await client.deny(turn.id, approval.id, "The operator refused.")
        print(turn.answer or turn.error)
        print("Payments:", list(payments.values()))


if __name__ == "__main__":
    asyncio.run(main())
