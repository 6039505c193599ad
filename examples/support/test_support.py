"""The desk's tests. They need pytest-asyncio, and no key.

$ pytest examples/support
"""

import io

from PIL import Image
from support import Shop, Verdict, triage

import perdure
from perdure.testing import Harness, answer, call, say

REFUNDED = Verdict(outcome="refunded", reply="Your money is on its way.")
DECLINED = Verdict(outcome="declined", reply="Sorry.")


def refunding(harness: Harness, cents: int, verdict: Verdict) -> None:
    delegation = call("delegate", task="Refund order B-2.")
    harness.script(delegation, call("refund", order="B-2", cents=cents), say("It is dealt with."), answer(verdict))


async def test_the_model_sees_the_photo(harness: Harness) -> None:
    harness.script(answer(DECLINED))
    Image.new("RGB", (64, 64), "white").save(photo := io.BytesIO(), "PNG")
    async with harness.client(triage, deps=Shop()) as client:
        assert await client.run(triage, "Broken.", attachments=[perdure.Attachment(data=photo.getvalue())]) == DECLINED
    assert b"data:image/png" in harness.requests[0].raw


async def test_the_customer_is_asked_for_the_order(harness: Harness) -> None:
    harness.script(call("ask_user", question="Which order?"), call("find_order", order="A-17"), answer(DECLINED))
    async with harness.client(triage, deps=Shop()) as client:
        turn = await harness.settled(await client.start("Broken.", agent=triage))
        await client.answer(turn.id, turn.questions[0].key, "A-17")
        assert (await client.result(turn.id)).output == DECLINED.model_dump()
    assert harness.requests[1].messages[-1]["content"] == "A-17"


async def test_a_large_refund_waits_for_an_operator_and_then_for_the_bank(harness: Harness) -> None:
    refunding(harness, 25_000, REFUNDED)
    async with harness.client(triage, deps=(shop := Shop())) as client:
        turn = await harness.settled(await client.start("Broken.", agent=triage))
        assert turn.approvals[0].operator and not shop.transfers
        await client.approve(turn.id, turn.approvals[0].id, arguments={"order": "B-2", "cents": 20_000})
        await harness.settled(turn)
        [(reference, cents)] = shop.transfers.items()
        await client.answer(turn.id, reference, {"status": "paid"})
        assert ((await client.result(turn.id)).output, cents) == (REFUNDED.model_dump(), 20_000)


async def test_a_bank_that_never_calls_back_is_given_five_days(harness: Harness) -> None:
    refunding(harness, 4_500, DECLINED)
    async with harness.client(triage, deps=Shop()) as client:
        await client.result((await harness.skip_timer(await client.start("Broken.", agent=triage))).id)
    assert "timed out" in harness.requests[2].messages[-1]["content"]


async def test_a_crash_never_pays_twice(harness: Harness) -> None:
    refunding(harness, 4_500, DECLINED)
    harness.crash_at(step=1)
    async with harness.client(triage, deps=(shop := Shop())) as client:
        await client.run(triage, "Broken.")
    assert len(shop.transfers) == 1 and "unknown" in harness.requests[2].messages[-1]["content"]
