"""Each shape that real endpoints give a reply is read into the same plain message."""

import asyncio
import gzip
import json
from codecs import BOM_UTF8
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.provider import Ask, Models
from perdure.settings import Settings
from perdure.types.messages import Message, Usage
from tests.scripted_model import DONE, ScriptedModel, calls, chunk, event, fail, plain, raw, say

STOP = chunk({}, "stop")
HI = chunk({"content": "Hi"})
SIGNATURE = {"google": {"thought_signature": "c2ln"}}


def part(name=None, arguments=None, **fields):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]})


def details(**fields):
    return chunk({"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]})


MINTED = "minted"
CALLS = {
    "interleaved by index": (
        [part("f", '{"n"', index=0, id="a"), part("g", "{}", index=1, id="b"), part(None, ":1}", index=0)],
        [("a", "f", {"n": 1}), ("b", "g", {})],
    ),
    "no index": (
        [part("f", '{"n"', id="a"), part("g", '{"m"', id="b"), part(None, ":2}"), part(None, ":1}", id="a")],
        [("a", "f", {"n": 1}), ("b", "g", {"m": 2})],
    ),
    "one index, new id": (
        [part("f", "{}", index=0, id="a"), part("g", '{"n"', index=0, id="b"), part(None, ":1}", index=0)],
        [("a", "f", {}), ("b", "g", {"n": 1})],
    ),
    "one id twice": (
        [part("f", "{}", index=0, id="shell:0"), part("g", "{}", index=1, id="shell:0")],
        [("shell:0", "f", {}), (MINTED, "g", {})],
    ),
    "no id": ([part("f", "{}", index=0)], [(MINTED, "f", {})]),
    "numeric id": ([part("f", "{", index=0, id=0), part(None, "}", index=0, id=0)], [("0", "f", {})]),
    "overlong id and name": ([part("f" * 999, "{}", index=0, id="x" * 65)], [(MINTED, "f" * 128, {})]),
    "no name": ([part(None, "{}", index=0, id="a")], [("a", "unnamed", {})]),
    "name in every delta": ([part("f", "{", index=0, id="a"), part("f", "}", index=0)], [("a", "f", {})]),
    "arguments as an object": ([part("f", {"n": 1}, index=0, id="a")], [("a", "f", {"n": 1})]),
    "empty arguments": ([part("f", "", index=0, id="a")], [("a", "f", {})]),
    "a surrogate pair split in arguments": (
        [part("f", '{"s":"\ud83d', index=0, id="a"), part(None, '\ude00"}', index=0)],
        [("a", "f", {"s": "😀"})],
    ),
}


@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
@pytest.mark.parametrize(("chunks", "expected"), CALLS.values(), ids=CALLS)
async def test_tool_calls(wire, chunks, expected, finish):
    reply = await wire.ask(raw(*chunks, chunk({}, finish), DONE))

    assert not reply.malformed
    assert expected == [
        (MINTED if each.id.startswith("call_") else each.id, each.function.name, json.loads(each.function.arguments))
        for each in reply.message.tool_calls
    ]


@pytest.mark.parametrize("arguments", ['{"n":', "[1]", "null", '{"n":NaN}', '{"s":"\\ud800"}', '{"n":' + "[" * 9999])
async def test_arguments_that_are_no_object_are_stored_empty_with_an_error(wire, arguments):
    reply = await wire.ask(calls(("f", {"n": 1}), ("g", arguments)))

    assert [each.function.arguments for each in reply.message.tool_calls] == ['{"n": 1}', "{}"]
    assert list(reply.malformed) == [1]
    assert "must be a JSON object" in reply.malformed[1]


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
TEXTS = {
    "reasoning_content": ([chunk({"reasoning_content": "hm"}), HI, STOP], "Hi", "hm"),
    "empty reasoning_content": ([chunk({"reasoning_content": ""}), HI, STOP], "Hi", ""),
    "reasoning": ([chunk({"reasoning": "hm"}), HI, STOP], "Hi", "hm"),
    "reasoning twice": ([chunk({"reasoning": "hm", "reasoning_details": [{"text": "hm"}]}), HI, STOP], "Hi", "hm"),
    "content as a list": ([chunk({"content": [THINKING, {"type": "text", "text": "Hi"}]}), STOP], "Hi", "hm"),
    "line separators": (
        ['data: {"choices":[{"delta":{"content":"a\u2028b\u2029c\x85d"}}]}\n\n'.encode(), STOP],
        "a\u2028b\u2029c\x85d",
        None,
    ),
    "BOM, CRLF and no space": ([b"\xef\xbb\xbfdata:%b\r\n\r\n" % json.dumps(HI).encode(), STOP], "Hi", None),
    "keep-alives": ([b": ping\n\n", {}, HI, b"data:\n\n", b"event: ping\ndata: x\n\n", STOP, DONE], "Hi", None),
    "hollow chunks": ([{"choices": []}, {"choices": [{"index": 0}]}, HI, STOP, chunk({}), DONE], "Hi", None),
    "text with the finish": ([chunk({"content": "Hi"}, "stop")], "Hi", None),
    "no blank line at the end": ([HI, event(STOP).rstrip()], "Hi", None),
    "half a chunk after the finish": ([HI, STOP, b'data: {"usa'], "Hi", None),
    "a split surrogate pair": ([chunk({"content": "a\ud83d"}), chunk({"content": "\ude00"}), STOP], "a😀", None),
    "unstorable text": ([chunk({"content": "\0\ude00a\ud83d"}), STOP], "\ufffd\ufffda\ufffd", None),
    "think tags": (
        [chunk({"content": each}) for each in ("\n<th", "ink>h", "m</", "think>\n", "\nHi")] + [STOP],
        "Hi",
        "hm",
    ),
    "an open think tag": ([chunk({"content": "<think>a <"}), STOP], "", "a <"),
    "a later think tag": ([HI, chunk({"content": "<think>a</think>"}), STOP], "Hi<think>a</think>", None),
    "half a think tag": ([chunk({"content": "<thin"}), STOP], "<thin", None),
    "nothing": ([STOP, DONE], "", None),
}


@pytest.mark.parametrize(("pieces", "text", "reasoning"), TEXTS.values(), ids=TEXTS)
async def test_text_and_reasoning(wire, pieces, text, reasoning):
    reply = await wire.ask(raw(*pieces))

    assert (reply.message.content, reply.message.reasoning_content, reply.usage) == (text, reasoning, None)
    assert (wire.streamed("text"), wire.streamed("reasoning")) == (text, reasoning or "")
    assert all(delta.text for delta in wire.deltas)


async def test_reasoning_details_are_joined_and_signatures_kept(wire):
    sealed = [details(type="reasoning.encrypted", data=data) for data in ("AA", "BB")]
    signed = part("f", "{}", id="a", extra_content=SIGNATURE)

    reply = await wire.ask(raw(details(text="h"), details(text="m"), details(signature="sig"), *sealed, signed, STOP))

    assert reply.message.reasoning_details == [
        {"type": "reasoning.text", "index": 0, "text": "hm", "signature": "sig"},
        {"type": "reasoning.encrypted", "index": 0, "data": "AA"},
        {"type": "reasoning.encrypted", "index": 0, "data": "BB"},
    ]
    assert reply.message.tool_calls[0].extra_content == SIGNATURE
    assert wire.streamed("reasoning") == "hm"


COUNTS = {"prompt_tokens": 9, "completion_tokens": 2}
USAGES = {
    "openai": {"choices": [], "usage": {**COUNTS, "prompt_tokens_details": {"cached_tokens": 4}}},
    "deepseek": {"usage": {**COUNTS, "prompt_cache_hit_tokens": 4, "prompt_tokens_details": None}},
    "kimi": {"choices": [{"usage": {**COUNTS, "cached_tokens": 4}}]},
    "groq": {"x_groq": {"usage": {**COUNTS, "prompt_tokens_details": {"cached_tokens": 4}}}},
}


@pytest.mark.parametrize("last", USAGES.values(), ids=USAGES)
async def test_the_last_usage_wins_wherever_it_is(wire, last):
    reply = await wire.ask(raw({**HI, "usage": {"prompt_tokens": 1}}, STOP, last, {"usage": None}, DONE))

    assert reply.usage == Usage(prompt_tokens=9, cached_tokens=4, completion_tokens=2)


async def test_usage_and_done_make_a_reply_whole_without_a_finish_reason(wire):
    reply = await wire.ask(raw(HI, {"usage": COUNTS}, DONE))

    assert (reply.message.content, reply.usage.total) == ("Hi", 11)


@pytest.mark.parametrize("api", ["chat_completions", "responses", "messages"])
@pytest.mark.parametrize("absurd", [-1, 1e20, float("nan"), 10**400, "many", [3]])
async def test_an_absurd_count_is_unknown(connect, api, absurd):
    wire = connect(api=api, prices={"input": 1, "output": 1})
    usage = {
        "prompt_tokens": absurd,
        "input_tokens": absurd,
        "completion_tokens": 2,
        "output_tokens": 2,
        "cost": absurd,
    }
    body = {"choices": [{"message": {}}], "output": [], "content": [], "usage": usage}

    assert (await wire.ask(fail(200, body))).usage == Usage(completion_tokens=2, cost=None)


@pytest.mark.parametrize("finish", ["MAX_TOKENS", "length", "model_length"])
async def test_a_cut_off_reply_keeps_its_text_and_loses_its_calls(wire, finish):
    reply = await wire.ask(calls(("f", {}), ("g", '{"n":'), text="So far", finish=finish))

    assert (reply.cut_off, reply.message.content, reply.message.tool_calls) == (True, "So far", None)
    assert not reply.malformed


async def test_a_connection_lost_after_the_finish_costs_nothing(wire):
    assert (await wire.ask(raw(HI, STOP, cut=True))).message.content == "Hi"


async def test_plain_json_is_read_like_a_stream(wire):
    two = [{"function": {"name": name, "arguments": "{}"}} for name in "fg"]

    reply = await wire.ask(plain("Hi there", finish=None, reasoning_content="hm", tool_calls=two))

    assert (reply.message.content, reply.message.reasoning_content) == ("Hi there", "hm")
    assert [each.function.name for each in reply.message.tool_calls] == ["f", "g"]
    assert reply.usage.completion_tokens == 2


async def test_a_stream_is_read_though_it_is_compressed_has_a_byte_order_mark_and_leaves_its_last_event_open(wire):
    body = gzip.compress(BOM_UTF8 + event(HI) + b": ping\n\n" + event(STOP).rstrip())
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}

    assert (await wire.ask(raw(body[:20], body[20:], headers=headers))).message.content == "Hi"


async def test_a_connection_is_used_again(wire):
    for _ in range(3):
        await wire.ask(say("Hi"))

    assert wire.model.connections == 1


def split(whole, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def test_any_split_of_a_stream_gives_the_same_message():
    texts = st.text(st.sampled_from('a "\\\n\ré\u2028\x85😀'), min_size=1, max_size=12)

    def halves(text):
        return text.replace("😀", "\ud83d\ude00")

    @settings(derandomize=True, deadline=None, max_examples=100, database=None)
    @given(texts, texts, st.sampled_from(["\n", "\r\n", "\r"]), st.data())
    def check(text, reasoning, newline, data):
        arguments = json.dumps({"text": text}, ensure_ascii=False)
        chunks = [chunk({"reasoning_content": piece}) for piece in split(halves(reasoning), data)]
        chunks += [chunk({"content": piece}) for piece in split(halves(text), data)]
        chunks += [part("f", piece, index=0, id="a") for piece in split(halves(arguments), data)]
        stream = "".join(f"data: {json.dumps(each, ensure_ascii=False)}{newline * 2}" for each in [*chunks, STOP])
        model.script(raw(*split(stream.encode(errors="backslashreplace"), data)))
        deltas = []

        message = runner.run(
            endpoint.ask(Ask("scripted", "", [Message(role="user")], [], "scope"), deltas.append)
        ).message

        assert (message.content, message.reasoning_content) == (text, reasoning)
        assert [each.function.arguments for each in message.tool_calls] == [arguments]
        assert "".join(delta.text for delta in deltas) == reasoning + text

    with ScriptedModel() as model, asyncio.Runner() as runner:
        endpoint = Models(Settings(model="scripted", base_url=model.url))
        check()
        runner.run(endpoint.aclose())
