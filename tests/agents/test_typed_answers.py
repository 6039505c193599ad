"""With an output type, a turn's output is valid or the turn does not complete."""

import pytest
from pydantic import BaseModel, field_validator

import perdure
from tests import vendor_rules
from tests.project import finish
from tests.scripted_model import answer, call, calls, say


class Verdict(BaseModel):
    cents: int
    currency: str = "USD"

    @field_validator("cents")
    @classmethod
    def whole_dollars(cls, cents):
        assert cents % 100 == 0, "must be whole dollars"
        return cents


@perdure.tool(read_only=True)
def look(found: bool = True) -> str:
    """Look."""
    if not found:
        raise perdure.ToolError("Nothing.")
    return "Seen."


judge = perdure.Agent("judge", tools=[look], output=Verdict)


@pytest.mark.parametrize("api", ["chat_completions", "responses", "messages"])
async def test_a_right_answer_beside_tools_costs_no_extra_call_and_the_conversation_goes_on(project, model, api):
    model.check = vendor_rules.broken
    model.script(call("look"), calls(("look", {}), ("final_answer", {"cents": 100})), answer(cents=200))
    async with perdure.Client(project.settings(api=api), agents=[judge]) as client:
        assert await client.run(judge, "Judge.", conversation_id="c") == Verdict(cents=100)
        assert (await finish(client, conversation_id="c")).output == {"cents": 200, "currency": "USD"}
    assert (len(model.requests), model.refusals) == (3, [])


async def test_a_wrong_answer_goes_back_with_the_errors_and_the_right_json_in_words_is_taken(harness):
    failed = calls(("look", {"found": False}), ("final_answer", {"cents": 100}))
    harness.script(answer(cents=150), say("A dollar."), failed, say('```json\n{"cents": 300}\n```'))
    async with harness.client(judge) as client:
        assert await client.run(judge, "Judge.") == Verdict(cents=300)
    told = [request.messages[-1]["content"] for request in harness.requests[1:]]
    assert "whole dollars" in told[0] and "calling final_answer" in told[1] and "not taken" in told[2]


async def test_a_model_that_stays_wrong_ends_with_no_output(harness):
    harness.model.respond = lambda request: answer(cents=len(harness.requests))
    async with harness.client(judge) as client:
        turn = await finish(client, agent="judge")
    assert (turn.end_reason, turn.output, len(harness.requests)) == ("no_output", None, 4) and "dollars" in turn.error


async def test_a_schema_of_any_shape_and_a_long_answer_work(harness):
    schema = {"type": "array", "items": {"$ref": "#/$defs/word"}, "$defs": {"word": {"type": "string"}}}
    harness.script(answer([{}]), answer(["long " * 5000]))
    async with harness.client() as client:
        assert (await finish(client, output_schema=schema)).output == ["long " * 5000]
        for wrong in ({"type": "thing"}, {"items": {"$ref": "http://127.0.0.1:1/schema"}}):
            with pytest.raises(perdure.InvalidRequest, match="output_schema"):
                await client.start("Go.", output_schema=wrong)
    assert "$[0]" in harness.requests[1].messages[-1]["content"]


class Thread(BaseModel):
    replies: list["Thread"]


@pytest.mark.parametrize(("output", "given"), [(Verdict | None, Verdict(cents=100)), (Thread, Thread(replies=[]))])
async def test_a_union_or_a_recursive_type_takes_its_fields_with_or_without_the_wrapper(harness, output, given):
    harness.script(answer(given), answer({"value": given}))
    async with harness.client(agent := perdure.Agent("judge", output=output)) as client:
        assert [await client.run(agent, "Judge.") for _ in range(2)] == [given, given]


async def test_an_agent_that_is_run_by_its_name_answers_in_text(harness):
    harness.script(answer(cents=100))
    async with harness.client(judge) as client:
        assert await client.run("judge", "Judge.") == '{"cents":100,"currency":"USD"}'
