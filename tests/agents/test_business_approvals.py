"""What runs is what was approved, argument for argument."""

import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

import perdure
from perdure.testing import call, calls, say
from tests.project import finish, first, results_of


def not_13(cents):
    assert cents != 13, "is unlucky"
    return cents


@pytest.fixture
def paid():
    return []


@pytest.fixture
async def client(harness, paid):
    def rule(arguments, context):
        return {0: "maybe"}.get(arguments["cents"], "operator" if arguments["cents"] > context.deps else "auto")

    @perdure.tool(approval=rule, approval_timeout=3600)
    def refund(order: str, cents: Annotated[int, AfterValidator(not_13)] = 50_000) -> None:
        paid.append(cents)

    @perdure.tool
    def tag(label: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]) -> None:
        paid.append(label)

    async with harness.client(tools=[refund, tag], deps=10_000) as client:
        yield client


async def test_a_rule_decides_and_an_operators_approval_is_never_waived(harness, client, paid):
    harness.script(calls(*[("refund", {"order": "A", "cents": cents}) for cents in ("100", 0, 10_100, 9_999_900)]))
    turn = await finish(client, approval="auto")
    turn = await harness.settled(await client.approve(turn.id, turn.approvals[0].id, always=True))
    assert (paid, turn.approvals[0].arguments["cents"]) == ([100, 10_100], 9_999_900)
    await client.stop(turn.id)
    assert "rule for its approval failed" in (await results_of(client, turn))[1]


async def test_the_approver_sees_the_defaults_that_will_run(harness, client, paid):
    harness.script(call("refund", order="A"), call("tag"), say("Done."))
    turn = await finish(client)
    assert turn.approvals[0].arguments == {"order": "A", "cents": 50_000}
    turn = await harness.settled(await client.approve(turn.id, turn.approvals[0].id))
    await harness.settled(await client.approve(turn.id, turn.approvals[0].id))
    assert paid == [50_000, turn.approvals[0].arguments["label"]]


async def test_changed_arguments_are_checked_again_and_everyone_is_told_what_ran(harness, client, paid):
    harness.script(call("refund", order="A"), call("refund", order="B"), say("Done."))
    turn, lower = await finish(client), {"order": "A", "cents": 20_000}
    key = turn.approvals[0].id
    for wrong in ({"order": "A", "cents": "lots"}, {"order": "A", "cent": 1}):
        with pytest.raises(perdure.InvalidRequest, match="still open"):
            await client.approve(turn.id, key, arguments=wrong)
    turn = await harness.settled(await client.approve(turn.id, key, arguments=lower, by="Accounts"))
    with pytest.raises(perdure.Conflict, match="other arguments"):
        await client.approve(turn.id, key)
    await harness.settled(await client.approve(turn.id, turn.approvals[0].id, arguments={"order": "B", "cents": 13}))
    assert paid == [20_000] and "is unlucky" in (await results_of(client, turn))[1]
    answered = (await first(client, turn, "approval_answered")).value
    assert (answered["by"], answered["arguments"]) == ("Accounts", lower)
    assert (await first(client, turn, "tool_started")).value["arguments"] == lower
    assert "Accounts approved" in (told := harness.requests[1].messages[-1]["content"]) and "20000" in told


async def test_an_approval_that_expires_is_not_a_denial(harness, client, paid):
    harness.script(call("refund", order="A"), say("Later."))
    turn = await finish(client)
    assert turn.approvals[0].expires_at
    await client.result((await harness.skip_timer(turn)).id)
    [told] = await results_of(client, turn)
    assert "Nobody answered" in told and "denied" not in told and not paid
    with pytest.raises(perdure.Conflict, match="expired"):
        await client.approve(turn.id, turn.approvals[0].id)


async def test_an_answer_cannot_pass_for_an_approval(harness, client, paid):
    harness.script(call("refund", order="A"))
    turn = await finish(client)
    assert (await client.answer(turn.id, turn.approvals[0].id, True)).approvals == turn.approvals and not paid
