"""Each way that real endpoints fail becomes one error, which says what can be done."""

import asyncio
import socket
import threading
import time
import traceback
from email.utils import formatdate

import pytest

from perdure.errors import SettingsError
from perdure.provider import ProviderError
from perdure.types.messages import Message, ToolSpec
from tests.scripted_model import DONE, Response, calls, chunk, event, fail, raw, say

HI = chunk({"content": "Hi"})


def coded(status, message="x", **fields):
    return fail(status, {"error": {"message": message, **fields}})


def gemini(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "9s"}]
    return fail(429, [{"error": {"code": 429, "message": "Check your plan and billing.", "details": details}}])


async def failure(wire, *responses, **request):
    with pytest.raises(ProviderError) as raised:
        await wire.ask(*responses, **request)
    return raised.value


KINDS = {
    **{f"HTTP {status}": (fail(status), "transient") for status in (408, 429, 500, 502, 503, 529)},
    "a proxy's page": (fail(502, b"<h1>Bad gateway\xff</h1>"), "transient"),
    "a web page under 200": (fail(200, b"<html>"), "transient"),
    "an error as the body of a 200": (coded(200, code=401), "auth"),
    "error in a stream": (raw(HI, {"error": {"code": 502, "message": "x"}, "choices": []}), "transient"),
    "error in a choice": (raw(HI, {"choices": [{"error": {"code": 402}, "finish_reason": "error"}]}), "quota"),
    "vllm's error in a stream": (raw(HI, {"object": "error", "message": "x", "code": 400}), "rejected"),
    "groq's error in a stream": (raw(HI, {"x_groq": {"error": "x"}}, chunk({}, "stop")), "transient"),
    "an error event": (raw(HI, b'event: error\ndata: {"message":"x"}\n\n', chunk({}, "stop")), "transient"),
    "overflow in a stream": (raw({"error": {"code": "context_length_exceeded"}}), "overflow"),
    "a garbled chunk": (raw(HI, b"data: {oops\n\n", chunk({}, "stop")), "transient"),
    "a chunk of no known shape": (raw({"choices": 5}, chunk({}, "stop")), "transient"),
    "EOF before the finish": (raw(HI), "transient"),
    "DONE before the finish": (raw(HI, DONE), "transient"),
    "a dropped connection": (calls(("f", {}), cut=True), "transient"),
    "finish: error": (calls(("f", {}), finish="error"), "transient"),
    "finish: no resources": (calls(("f", {}), finish="insufficient_system_resource"), "transient"),
    "finish: content_filter": (calls(("f", {}), finish="content_filter"), "refused"),
    "finish: gemini's filter": (say("Hi", finish="content_filter: RECITATION"), "refused"),
    "openrouter's moderation": (coded(403, metadata={"reasons": ["x"], "flagged_input": "token limit"}), "refused"),
    "anthropic's spending cap": (fail(400, "You have reached your specified API usage limits."), "quota"),
    "a minute's tokens, partly used": (fail(429, "TPM: Limit 30000, Used 29000, Requested 4000"), "transient"),
    "azure's filter": (coded(400, code="content_filter"), "refused"),
    "a bad request": (fail(400), "rejected"),
    "mistral's detail": (fail(422, {"object": "error", "message": {"detail": [{"msg": "no"}]}}), "rejected"),
    "401": (fail(401), "auth"),
    "403": (fail(403, b""), "auth"),
    "gemini's bad key": (fail(400, [{"error": {"message": "API key not valid."}}]), "auth"),
    "openai's quota": (coded(429, code="insufficient_quota"), "quota"),
    "kimi's quota": (coded(429, type="exceeded_current_quota_error"), "quota"),
    "402": (fail(402), "quota"),
    "xai's quota": (fail(403, {"code": "x", "error": "Your team reached its monthly spending limit."}), "quota"),
    "gemini's day": (gemini("GenerateRequestsPerDayPerProjectPerModel"), "quota"),
    "gemini's minute": (gemini("GenerateRequestsPerMinutePerProjectPerModel"), "transient"),
    "groq's billing hint": (coded(429, "Upgrade under billing.", code="rate_limit_exceeded"), "transient"),
    "a rate limit on tokens": (fail(429, "You hit your token limit for this minute."), "transient"),
    "404": (fail(404), "model"),
    "an unknown model under 400": (fail(400, "x/y is not a valid model ID"), "model"),
    "a redirect": (fail(301, b"", {"location": "/elsewhere"}), "model"),
}


@pytest.mark.parametrize(("response", "kind"), KINDS.values(), ids=KINDS)
async def test_kinds(wire, response, kind):
    assert (await failure(wire, response)).kind == kind
    assert len(wire.model.requests) == 1


OVERFLOWS = {
    "openai": (coded(400, code="context_length_exceeded"), None),
    "llama.cpp": (coded(400, type="exceed_context_size_error", n_prompt_tokens=5000, n_ctx=4096), 4096),
    "anthropic": (fail(400, "prompt is too long: 210000 tokens > 200000 maximum"), 200000),
    "gemini": (fail(400, "The input token count (9999) exceeds the maximum number of tokens allowed (8192)."), 8192),
    "xai": (fail(400, "This model's maximum prompt length is 131072 but the request has 140000"), 131072),
    "openrouter": (fail(400, "This endpoint's maximum context length is 32768 tokens."), 32768),
    "groq": (fail(400, "Please reduce the length of the messages."), None),
    "kimi": (fail(400, "Your request exceeded model token limit: 262144"), 262144),
    "openai's allowance": (
        coded(429, "Request too large. TPM: Limit 30000, Requested 41000.", code="rate_limit_exceeded"),
        30000,
    ),
    "with the output": (
        fail(400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
        200000,
    ),
    "behind openrouter": (coded(400, metadata={"raw": '{"error":{"code":"context_length_exceeded"}}'}), None),
    "groq's allowance": (coded(413, "Limit 6000, Requested 9000", code="rate_limit_exceeded"), 6000),
}


@pytest.mark.parametrize(("response", "window"), OVERFLOWS.values(), ids=OVERFLOWS)
async def test_overflow_gives_the_window_if_the_provider_does(wire, response, window):
    error = await failure(wire, response)

    assert (error.kind, error.window) == ("overflow", window)


def only_short(words):
    return lambda request: fail(400, words) if len(request.raw) > 4000 else say("ok", prompt_tokens=7)


LONG = [Message(role="user", content="word " * 1000)]


@pytest.mark.parametrize("api", ["chat_completions", "responses", "messages"])
@pytest.mark.parametrize(
    "words", ["Input is too long for requested model.", "It exceeds the maximum allowed input length", "Zu lang."]
)
async def test_an_overflow_in_any_words_is_found_by_a_short_request_which_is_billed(connect, api, words):
    wire = connect(api=api)
    wire.model.respond = only_short(words)

    error = await failure(wire, messages=LONG)

    assert (error.kind, error.usage.prompt_tokens, wire.deltas) == ("overflow", 7, [])
    assert words in str(error)


@pytest.mark.parametrize(("then", "kind"), [(fail(400, "No."), "rejected"), (fail(503), "transient")])
async def test_a_rejection_is_no_overflow_unless_the_short_request_is_taken(wire, then, kind):
    assert (await failure(wire, fail(400, "No."), then, messages=LONG)).kind == kind


A_DAY = {"error": {"code": "rate_limit_exceeded", "message": "Rate limit reached on requests per day (RPD)."}}
LONG_WAITS = {
    "a header": (fail(429, A_DAY, {"retry-after": "10920"}), "quota", 10920),
    "prose in a stream": (
        raw({"error": {"code": "rate_limit_exceeded", "message": "Try again in 3h2m"}}),
        "quota",
        10920,
    ),
    "no wait": (fail(429, A_DAY), "quota", None),
    "a short wait": (fail(429, A_DAY, {"retry-after": "300"}), "transient", 300),
}


@pytest.mark.parametrize(("response", "kind", "seconds"), LONG_WAITS.values(), ids=LONG_WAITS)
async def test_a_rate_limit_with_a_long_wait_is_a_quota_that_says_when_it_ends(wire, response, kind, seconds):
    error = await failure(wire, response)

    assert (error.kind, error.retry_after) == (kind, seconds)


DELAYS = {
    "milliseconds": (fail(429, headers={"retry-after-ms": "800", "retry-after": "1"}), 0.8),
    "seconds": (fail(503, headers={"Retry-After": "2.5"}), 2.5),
    "a past date": (fail(429, headers={"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}), 0),
    "a far date": (fail(503, headers={"retry-after": formatdate(time.time() + 86400, usegmt=True)}), 300),
    "prose": (fail(429, "Please try again in 1m2.5s."), 62.5),
    "prose in words": (fail(429, "Please retry after 6 seconds."), 6),
    "gemini": (gemini("PerMinute"), 9),
    "nonsense": (fail(429, headers={"retry-after": "nan"}), None),
}


@pytest.mark.parametrize(("response", "seconds"), DELAYS.values(), ids=DELAYS)
async def test_delays(wire, response, seconds):
    assert (await failure(wire, response)).retry_after == seconds


async def test_keep_alives_do_not_hide_a_stall(connect):
    endless = raw(HI, *[b": ping\n\n", {}, chunk({"content": ""})] * 10_000, delay=0.01)

    error = await failure(connect(stall_timeout=0.2), endless)

    assert (error.kind, str(error)) == ("transient", "The model stalled: nothing came for 0.2 s.")


async def test_the_first_delta_has_a_longer_allowance(connect):
    release = threading.Event()
    asyncio.get_running_loop().call_later(0.3, release.set)
    late = Response(ending=lambda request: event(chunk({"content": "Hi"}, "stop")), hold=release)

    assert (await connect(stall_timeout=0.1, first_delta_timeout=60).ask(late)).message.content == "Hi"
    assert "0.6 s" in str(await failure(connect(stall_timeout=0.1), raw(hold=threading.Event())))


@pytest.mark.parametrize("cause", ["No GPU is free.", '{"error": {"message": "No GPU is free."}}'])
async def test_the_cause_behind_openrouter_is_shown(wire, cause):
    error = await failure(wire, coded(502, "Provider returned error", metadata={"raw": cause}))

    assert str(error) == "The provider answered 502: Provider returned error: No GPU is free."


UNPARSED = {"error": {"code": "tool_use_failed", "message": "Bad call.", "failed_generation": "<function=g{"}}


@pytest.mark.parametrize("response", [fail(400, UNPARSED), raw(HI, UNPARSED)], ids=["400", "in a stream"])
async def test_a_call_that_the_provider_cannot_parse_is_malformed_a_few_times_at_most(wire, response):
    tools = [ToolSpec(name=name, description="", parameters={}) for name in "fg"]
    messages = [Message(role="user", content="Go")]
    for _ in range(3):
        reply = await wire.ask(response, messages=messages, tools=tools)
        [call] = reply.message.tool_calls
        assert call.function.name == "g" and "malformed" in reply.malformed[0]
        messages += [reply.message, Message(role="tool", tool_call_id=call.id, content=reply.malformed[0])]

    with pytest.raises(ProviderError, match="keeps making malformed tool calls"):
        await wire.ask(response, messages=messages, tools=tools)


async def test_a_slow_reply_is_no_stall(connect):
    reply = await connect(stall_timeout=1.5).ask(say("word " * 40, delay=0.05))

    assert reply.message.content == "word " * 40


async def test_an_endpoint_that_is_down_is_named(connect):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unheard.getsockname()[1]}"
        error = await failure(connect(base_url=f"http://{place}/v1"))

    assert error.kind == "transient"
    assert f"{place} failed: it was refused" in str(error)


async def test_a_host_that_is_not_found_is_named_with_its_setting(connect, monkeypatch):
    def not_found(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", not_found)

    error = await failure(connect(base_url="http://typo.invalid/v1"))

    assert "typo.invalid failed" in str(error) and "Name or service not known" in str(error)
    assert "PERDURE_BASE_URL" in str(error)


async def test_https_to_a_plain_port_points_at_the_scheme(connect, wire):
    error = await failure(connect(base_url=wire.model.url.replace("http:", "https:")))

    assert "PERDURE_BASE_URL, with its http or https" in str(error)


@pytest.mark.parametrize("headers", [{"x": "a" * 200_000}, {"no name": "a"}], ids=["oversized", "malformed"])
async def test_a_header_that_cannot_be_read_is_a_failed_connection(wire, headers):
    error = await failure(wire, fail(200, headers=headers))

    assert error.kind == "transient"
    assert "HTTP header" in str(error)


async def test_a_password_in_the_url_is_sent_as_basic_auth(connect, wire):
    await connect(base_url=wire.model.url.replace("//", "//ann:p%40ss@")).ask(say("Hi"))

    assert wire.request.headers["authorization"] == "Basic YW5uOnBAc3M="


async def test_a_missing_file_of_certificates_is_named(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))

    with pytest.raises(SettingsError, match="SSL_CERT_FILE"):
        connect(base_url="https://127.0.0.1/v1")


@pytest.mark.parametrize("piece", [chunk({"content": "x" * 2**20}), b"x" * 2**20], ids=["text", "one line"])
async def test_an_endless_reply_is_refused(wire, piece):
    error = await failure(wire, raw(*[piece] * 17))

    assert (error.kind, str(error)) == ("rejected", "The model's reply is over the limit of 16 MB.")


@pytest.mark.parametrize("padding", [0, 965])
async def test_an_echoed_key_is_in_no_reason_or_traceback(connect, padding):
    key = "sk-" + "topsecret" * 4

    error = await failure(connect(api_key=key), fail(401, f"{'x' * padding}{key}\0\ud800{'y' * 9999}"))

    assert len(str(error).encode()) < 1100
    assert "sk-" not in "".join(traceback.format_exception(error))


async def test_cancelling_hangs_up(wire):
    asking = asyncio.create_task(wire.ask(say("Hi", hold=threading.Event())))
    while not wire.deltas:
        await asyncio.sleep(0.01)

    asking.cancel()

    async with asyncio.timeout(30):
        while not wire.request.closed:
            await asyncio.sleep(0.01)
    assert asking.cancelled()


async def test_500_streams_run_at_once(wire):
    release = threading.Event()
    wire.model.respond = lambda request: say("Hi", hold=release)

    replies = asyncio.gather(*(wire.ask() for _ in range(500)))
    while wire.model.peak < 500 and not replies.done():
        await asyncio.sleep(0.05)
    release.set()

    assert [reply.message.content for reply in await replies] == ["Hi"] * 500
