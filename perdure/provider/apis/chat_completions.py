"""chat/completions: written in each provider's dialect, and read tolerantly of them all."""

from collections.abc import Iterator
from typing import Any

from pydantic import JsonValue

from perdure.provider import reader
from perdure.provider.failures import classify, error_in
from perdure.provider.outgoing import Json, Step, in_fixed_order
from perdure.provider.prices import Counts
from perdure.provider.profiles import Profile
from perdure.provider.reader import Call, Kind, as_text, mend_json
from perdure.provider.types import Ask, Delta, Model, Option
from perdure.types.messages import AttachmentRef, Block, Message, ToolCall

ROUTE = "chat/completions"
TRANSCRIPT = "messages"

_BRIDGE = Message(role="assistant", content="Noted.")
_UNSIGNED: dict[str, JsonValue] = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DETAIL_TEXTS = ("text", "summary")


def options(ask: Ask, model: Model) -> Iterator[Option]:
    profile, settings = model.profile, model.settings
    if profile.scope_field:
        yield Option(profile.scope_field, ask.scope)
    if profile.asks_for_usage and settings.extra_body.get("stream", True):
        yield Option("stream_options", {"include_usage": True})
    if settings.model.startswith(profile.caches_on_request):
        yield Option("cache_control", {"type": "ephemeral"})
    if settings.reasoning_effort:
        yield Option("reasoning_effort", settings.reasoning_effort, "reasoning.effort|support thinking")
    if settings.max_output_tokens:
        yield Option(profile.limit_field, settings.max_output_tokens)


def head(ask: Ask, model: Model, fields: Json) -> tuple[Json, list[Json]]:
    tools = [{"type": "function", "function": tool.model_dump()} for tool in ask.tools]
    system = [{"role": "system", "content": ask.system_prompt}] if ask.system_prompt else []
    return fields | ({"tools": tools} if tools else {}), system


def write(step: Step, profile: Profile) -> Iterator[Json]:
    before = "assistant"
    for message in _with_files_moved(step.messages):
        if profile.alternates and message.role == "user" and before != "assistant":
            yield _spell(_BRIDGE, step, profile)
        yield _spell(message, step, profile)
        before = message.role


def _with_files_moved(messages: list[Message]) -> Iterator[Message]:
    """Move tools' attachments to a user message after the last result, since a result can only be text here."""
    files = [file for message in messages if message.role == "tool" for file in message.attachments or ()]
    last = max((at for at, message in enumerate(messages) if message.role == "tool"), default=None)
    for at, message in enumerate(messages):
        yield message
        if at == last and files:
            names = ", ".join(file.name for file in files)
            yield Message(role="user", content=f"[perdure] The tool calls above returned: {names}", attachments=files)


def _spell(message: Message, step: Step, profile: Profile) -> Json:
    spelled: Json = {"role": message.role, "content": message.content}
    if message.attachments and message.role == "user":
        text = [{"type": "text", "text": message.content}] if message.content else []
        spelled["content"] = [*(_file(file, step, profile) for file in message.attachments), *text]
    if message.tool_calls:
        spelled["tool_calls"] = [_spell_call(call, index, profile) for index, call in enumerate(message.tool_calls)]
    if message.tool_call_id is not None:
        spelled["tool_call_id"] = message.tool_call_id
    if profile.reasoning in ("if given", "always") and message.reasoning_content is not None:
        spelled["reasoning_content"] = message.reasoning_content
    elif profile.reasoning == "always" and message.role == "assistant":
        spelled["reasoning_content"] = " "
    elif profile.reasoning == "details" and message.reasoning_details:
        spelled["reasoning_details"] = in_fixed_order(message.reasoning_details)
    elif profile.reasoning == "chunks" and message.blocks:
        text = [{"type": "text", "text": message.content}] if message.content else []
        spelled["content"] = [*(in_fixed_order(block.fields) for block in message.blocks), *text]
    return spelled


def _spell_call(call: ToolCall, index: int, profile: Profile) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    spelled: Json = {"id": call.id, "type": "function", "function": function}
    if profile.signs_calls and (call.extra_content or index == 0):
        spelled["extra_content"] = in_fixed_order(call.extra_content or _UNSIGNED)
    return spelled


def _file(file: AttachmentRef, step: Step, profile: Profile) -> Json:
    if file.media_type.startswith("image/") or profile.pdf_part == "image_url":
        return {"type": "image_url", "image_url": {"url": step.data_url(file)}}
    return {"type": "file", "file": {"filename": file.name, "file_data": step.data_url(file)}}


class Reader(reader.Reader):
    def __init__(self) -> None:
        super().__init__()
        self._details: list[dict[str, Any]] = []
        self._by_index: dict[int, Call] = {}
        self._service_tier: object = None
        self._thinks_in_chunks = False

    def feed(self, chunk: Any) -> list[Delta]:
        if error := error_in(chunk):
            raise classify(error)
        choice = (chunk.get("choices") or [{}])[0]
        if error := choice.get("error"):
            raise classify(error)
        self._service_tier = chunk.get("service_tier") or self._service_tier
        if usage := chunk.get("usage") or choice.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self.counts = Counts.from_openai(usage, "prompt_tokens", "completion_tokens", self._service_tier)
        self.finish = choice.get("finish_reason") or self.finish
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        if len(delta) == 1 and type(text := delta.get("content")) is str:  # as nearly all are
            return self._add("text", text)
        self._add_refusal(delta.get("refusal"))
        return [*self._add_reasoning(delta), *self._add_content(delta.get("content"))]

    def feed_whole(self, body: Any) -> list[Delta]:
        if not error_in(body):
            choice = body["choices"][0]
            message = choice["message"]
            calls = [{**call, "index": index} for index, call in enumerate(message.get("tool_calls") or ())]
            choice.update(delta={**message, "tool_calls": calls}, finish_reason=choice.get("finish_reason") or "stop")
        return self.feed(body)

    def _signed(self) -> dict[str, Any]:
        if self._thinks_in_chunks and (thought := "".join(self._texts.get("reasoning", ()))):
            chunk: Json = {"type": "thinking", "thinking": [{"type": "text", "text": thought}], "closed": True}
            return {"blocks": [Block(kind="reasoning", fields=chunk)]}
        return {"reasoning_details": [_join_detail(detail) for detail in self._details] or None}

    def _add_content(self, content: Any, kind: Kind = "text") -> list[Delta]:
        if not isinstance(content, list):
            return self._add(kind, content)
        deltas = []
        for part in content:
            self._thinks_in_chunks |= "thinking" in part
            deltas += self._add_content(part.get("thinking"), "reasoning") + self._add_content(part.get("text"), kind)
        return deltas

    def _add_reasoning(self, delta: Any) -> list[Delta]:
        # OpenRouter gives the same words twice, as `reasoning` and in the details.
        detailed = "".join([self._add_detail(detail) for detail in delta.get("reasoning_details") or ()])
        if text := delta.get("reasoning_content") or delta.get("reasoning") or detailed:
            return self._add("reasoning", text)
        if delta.get("reasoning_content") == "":
            self._texts.setdefault("reasoning", [])
        return []

    def _add_detail(self, part: dict[str, Any]) -> str:
        self.size += len(str(part))
        key = part.get("type"), part.get("index")
        detail = next((each for each in reversed(self._details) if (each.get("type"), each.get("index")) == key), None)
        # An encrypted block is whole, and a signature closes a block of text.
        if detail is None or part.get("data") or (detail.get("signature") and part.get("text")):
            self._details.append(detail := {})
        for name, value in part.items():
            if name in _DETAIL_TEXTS:
                detail.setdefault(name, []).append(value or "")
            elif value or name not in detail:
                detail[name] = value
        return "".join(part.get(name) or "" for name in _DETAIL_TEXTS)

    def _add_call(self, part: dict[str, Any]) -> None:
        function = part.get("function") or {}
        call_id = "" if part.get("id") is None else str(part["id"])
        arguments = as_text(function.get("arguments"))
        index = part.get("index")
        call = self._continued(index, call_id)
        if call is None:
            self._calls.append(call := Call())
            self.size += 256
        if index is not None:
            self._by_index[index] = call
        call.id = call.id or call_id
        call.name = call.name or function.get("name") or ""
        call.arguments.append(arguments)
        self.size += len(arguments)
        if extra_content := part.get("extra_content"):
            call.extra_content = extra_content
            self.size += len(str(extra_content))

    def _continued(self, index: int | None, call_id: str) -> Call | None:
        """Return the call that a delta with this index and id adds to, or None if it starts one."""
        candidates = reversed(self._calls) if index is None else filter(None, [self._by_index.get(index)])
        return next((call for call in candidates if not call_id or call.id in (call_id, "")), None)


def _join_detail(detail: dict[str, Any]) -> Any:
    return mend_json({name: "".join(value) if name in _DETAIL_TEXTS else value for name, value in detail.items()})
