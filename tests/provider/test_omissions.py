"""What a provider rejects is left out, reported, and remembered by the transcript."""

import base64

import pytest

from perdure.provider import ProviderError
from perdure.types.messages import Message
from tests.provider.test_apis import APIS, results, stored, user
from tests.samples import picture, scan
from tests.scripted_model import calls, fail, say

GOOD, BAD = picture("green", "good.png"), picture("black", "bad.png")


def encoded(attachment):
    return base64.b64encode(attachment.data)


def refusing(wire, part, refusal):
    wire.model.respond = lambda request: refusal if part in request.raw else say("Hi", reasoning="New")


def left_out(wire):
    return [(event.value["part"], event.value["name"]) for event in wire.notices]


@pytest.mark.parametrize("words", ["Invalid `signature` in `thinking` block", "Something is wrong."])
@pytest.mark.parametrize("api", APIS[1:])
async def test_old_reasoning_is_left_out_for_good_and_new_reasoning_is_sent(connect, api, words):
    wire = connect(api=api, reasoning_effort="low")
    old = (await wire.ask(calls(("f", {}), reasoning="Stale"))).message
    messages = [user("See", GOOD), old, *results(old)]
    refusing(wire, b"Stale", fail(400, words))

    reply = await wire.ask(messages=messages)
    assert left_out(wire) == [("reasoning", "earlier reasoning")] and words in wire.notices[0].value["reason"]

    restarted = connect(api=api, reasoning_effort="low")
    await restarted.ask(messages=[*messages, stored(reply.message), user()])
    assert (len(wire.model.requests), restarted.notices) == (4, [])
    assert b"New" in wire.request.raw and encoded(GOOD) in wire.request.raw


@pytest.mark.parametrize("api", APIS)
async def test_only_the_rejected_attachment_is_left_out_and_only_for_that_model(connect, api):
    wire, messages = connect(api=api), [user("See", GOOD, BAD)]
    refusing(wire, encoded(BAD), fail(400, "Could not process image"))

    messages += [stored((await wire.ask(messages=messages)).message), user()]
    assert left_out(wire) == [("attachment", "bad.png")]

    wire.model.requests.clear()
    await connect(api=api).ask(messages=messages)
    [request] = wire.model.requests
    assert encoded(GOOD) in request.raw and b"bad.png (image/png) is attached here, but" in request.raw
    await wire.ask(say("Hi"), messages=messages, name="another")
    assert encoded(BAD) in wire.request.raw


@pytest.mark.parametrize(
    "refusal",
    [
        fail(404, "No endpoints found that support image input"),
        fail(413, b"<h1>Request Entity Too Large</h1>"),
        fail(500, "image input is not supported"),
        fail(400, "unknown variant `image_url`, expected `text`"),
    ],
)
async def test_a_model_that_cannot_take_attachments_gets_notes(wire, refusal):
    refusing(wire, b"base64", refusal)

    await wire.ask(messages=[user("See", GOOD), Message(role="assistant", content="Green."), user("And", BAD, scan())])

    assert sorted(name for _, name in left_out(wire)) == ["bad.png", "good.png", "scan.pdf"]
    assert wire.request.raw.count(b"cannot be shown") == 3


@pytest.mark.parametrize(
    ("api", "field", "words"),
    [
        ("chat_completions", "reasoning_effort", "Unrecognized request argument supplied: reasoning_effort"),
        ("responses", "include", "Encrypted content is not supported with this model."),
        ("responses", "summary", "Your organization must be verified to generate reasoning summaries."),
        ("messages", "cache_control", "system.0.cache_control: Extra inputs are not permitted"),
        ("messages", "effort", "This model does not support effort level 'xhigh'."),
    ],
)
async def test_a_rejected_field_stays_out_after_a_restart(connect, api, field, words):
    wire = connect(api=api, reasoning_effort="xhigh")
    refusing(wire, b'"summary":"auto"' if field == "summary" else f'"{field}"'.encode(), fail(400, words))

    reply = await wire.ask()
    [(part, name)] = left_out(wire)
    await connect(api=api, reasoning_effort="xhigh").ask(messages=[user(), stored(reply.message), user()])

    assert (part, name.endswith(field), len(wire.model.requests)) == ("field", True, 3)


async def test_a_rejection_that_nothing_mends_is_raised_and_nothing_is_remembered(wire):
    messages = [user("See", GOOD, BAD)]
    wire.model.respond = lambda request: fail(400, "No stream_options, and no.")

    with pytest.raises(ProviderError, match="and no"):
        await wire.ask(messages=messages)
    assert wire.notices == []

    await wire.ask(say("Hi"), messages=messages)
    assert b"stream_options" in wire.request.raw and encoded(BAD) in wire.request.raw


async def test_old_attachments_make_room_for_new_ones_and_one_past_the_window_is_left_out(connect):
    wire, messages = connect(context_tokens=10_000), []
    for pages, dropped in [(2, 0), (1, 0), (3, 2), (9, 2)]:
        messages.append(user("See", scan(pages)))
        messages.append((await wire.ask(say("Hi"), messages=messages)).message)
        assert len(wire.notices) == dropped


async def test_the_same_picture_again_and_again_counts_each_time(wire):
    messages = [user("See", *[GOOD] * 101)]

    messages += [(await wire.ask(say("Hi"), messages=messages)).message, user("See", GOOD)]
    await wire.ask(say("Hi"), messages=messages)

    assert [request.raw.count(encoded(GOOD)) for request in wire.model.requests] == [0, 1]


@pytest.mark.parametrize("api", APIS)
async def test_an_attachment_is_named_in_case_the_server_drops_it_silently(connect, api):
    wire = connect(api=api)

    await wire.ask(say("Hi"), messages=[user("See", GOOD)])

    assert b"[Attached: good.png. If you cannot see it" in wire.request.raw
