"""One model call: write the request, read the reply, and ask again without what the provider rejects."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import httpx

from perdure.errors import SettingsError
from perdure.provider import profiles
from perdure.provider.apis import APIS
from perdure.provider.asks import Ask, Delta, Model, Reply
from perdure.provider.connection import Connection
from perdure.provider.failures import ProviderError, TooHeavy
from perdure.provider.omissions import Omissions
from perdure.provider.outgoing import Json, Transcripts, to_json
from perdure.provider.reader import UNPARSED, Reader
from perdure.provider.response import Patience, readable
from perdure.settings import Api, ModelSettings
from perdure.types.events import Event

MAX_UNPARSED_CALLS = 3

log = logging.getLogger(__name__)


class Endpoint:
    def __init__(
        self,
        settings: ModelSettings,
        url: str,
        patience: Patience,
        transcripts: Transcripts,
        plain: Callable[[str], str],
    ) -> None:
        """`plain` makes a provider's words fit to show."""
        self.settings, self.url = settings, httpx.URL(url)
        self.profile = profiles.choose(settings.provider, self.url.host)
        # Whoever set `extra_body` and no `api` wrote it for chat/completions.
        by_host = "chat_completions" if settings.extra_body else profiles.choose(None, self.url.host).api
        self.api: Api = settings.api or by_host
        self._speaker = APIS[self.api]
        if taken := {"model", "tools", self._speaker.TRANSCRIPT} & settings.extra_body.keys():
            raise SettingsError(f"extra_body cannot set {min(taken)!r}, which perdure fills in. Remove it.")
        self.connection = Connection(self.url, self._credentials() | settings.headers, patience)
        self._transcripts, self._plain = transcripts, plain
        self._refused: dict[str, set[str]] = defaultdict(set)

    async def ask(
        self, ask: Ask, model: Model, on_delta: Callable[[Delta], None], on_notice: Callable[[Event], None]
    ) -> Reply:
        options = self._speaker.options(ask, model)
        ours = [each for each in options if each.path.partition(".")[0] not in self.settings.extra_body]
        omissions = Omissions(ask, model, ours, self._refused[model.name])
        reader = await self._stream(ask, model, omissions, on_delta, on_notice)
        with readable():
            reply = reader.reply(model.name)
        message, usage = reply.message, reader.counts.usage(model.tariff) if reader.counts else None
        if omissions.marks or message.is_signed:
            message = message.model_copy(update={"origin": model.origin, "left_out": sorted(omissions.marks) or None})
        if self.profile.truncates and usage and 0 < usage.prompt_tokens < ask.tokens * 0.4:
            log.warning(
                "The model read only %d tokens of about %d, so it has probably dropped part of the conversation. "
                "Raise OLLAMA_CONTEXT_LENGTH, or set PERDURE_CONTEXT_TOKENS to the model's real window.",
                *(usage.prompt_tokens, ask.tokens),
            )
        return replace(reply, message=message, usage=usage)

    async def _stream(
        self,
        ask: Ask,
        model: Model,
        omissions: Omissions,
        on_delta: Callable[[Delta], None],
        on_notice: Callable[[Event], None],
    ) -> Reader:
        headers = {self.profile.scope_header: ask.scope} if self.profile.scope_header else {}
        is_accepted = False

        def show(*deltas: Delta) -> None:
            nonlocal is_accepted
            if not is_accepted:
                is_accepted = True
                for event in omissions.accept():
                    on_notice(event)
            for delta in deltas:
                on_delta(delta)

        while True:
            reader, body = self._speaker.Reader(), await self._body(ask, model, omissions)
            try:
                await self.connection.stream(self._speaker.ROUTE, body, headers, reader, show)
                if "malformed_function_call" in (reader.finish or "").lower():
                    raise ProviderError("rejected", "The provider could not parse it.", said="tool_use_failed")
            except ProviderError as error:
                if "tool_use_failed" in error.said:
                    self._stand_in(ask, reader, error)
                elif (
                    not is_accepted
                    and _may_be_one_part(error, ask)
                    and omissions.widen(error.said, self._plain(str(error)))
                ):
                    continue
                else:
                    raise
            show(*reader.flush())
            return reader

    async def _body(self, ask: Ask, model: Model, omissions: Omissions) -> bytes:
        optional: Json = {}
        for option in omissions.options:
            name, _, member = option.path.partition(".")
            optional[name] = {**optional.get(name, {}), member: option.value} if member else option.value
        caches = "cache_control" in optional
        fields, opening = self._speaker.head(ask, model, optional)
        fields = {"model": model.settings.model, "stream": True, **fields, **self.settings.extra_body}
        head = to_json({name: value for name, value in fields.items() if value is not None})
        said = await self._transcripts.encode(ask, model, omissions.omitted, self._speaker.write, caches)
        first, *rest = filter(None, [*(b"," + to_json(item) for item in opening), *said])
        return b"".join([head[:-1], f',"{self._speaker.TRANSCRIPT}":['.encode(), memoryview(first)[1:], *rest, b"]}"])

    def _stand_in(self, ask: Ask, reader: Reader, error: ProviderError) -> None:
        """Groq and Gemini parse the model's calls themselves, and fail the request if they cannot."""
        latest = [each for each in ask.messages[-2 * MAX_UNPARSED_CALLS :] if each.role == "tool"]
        if not ask.tools:
            raise error
        if sum((each.tool_call_id or "").startswith(UNPARSED) for each in latest) >= MAX_UNPARSED_CALLS:
            raise ProviderError("rejected", f"The model keeps making malformed tool calls. {error}")
        attempt = error.said.partition("failed_generation")[2]
        named = (tool.name for tool in ask.tools if re.search(rf"\b{re.escape(tool.name)}\b", attempt))
        reader.give_up_on_calls(next(named, ask.tools[0].name), self._plain(str(error)))

    def _credentials(self) -> dict[str, str]:
        key = self.settings.api_key
        bearer = {"authorization": f"Bearer {key}"} if key else {}
        if self.api != "messages":
            return bearer
        # Gateways differ in which of the two they read.
        is_gateway = profiles.choose(None, self.url.host).api != "messages"
        return (
            {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {}) | (bearer if is_gateway else {})
        )


def _may_be_one_part(error: ProviderError, ask: Ask) -> bool:
    """Whether the request may be taken without some part of it."""
    if isinstance(error, TooHeavy):
        return any(message.attachments for message in ask.messages)
    return error.kind == "rejected" and bool(error.said)
