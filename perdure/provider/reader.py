"""One tolerant reader: it folds the chunks of any provider's stream into a reply."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from perdure.provider.failures import ProviderError, classify, error_in
from perdure.text import clean, headline
from perdure.types.messages import Function, Message, ToolCall, Usage

_DETAIL_TEXTS = ("text", "summary")


class Delta(NamedTuple):
    kind: Literal["text", "reasoning"]
    text: str


@dataclass(frozen=True)
class Reply:
    message: Message
    usage: Usage | None = None
    cut_off: bool = False
    """The model ran out of room. Its tool calls, which may be incomplete, are dropped."""
    malformed: dict[int, str] = field(default_factory=dict)
    """By position, what to tell the model about each call whose arguments were not a JSON object."""


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None


class Reader:
    """`feed` it each chunk, then `flush` it and take its `reply`."""

    def __init__(self) -> None:
        self.size = 0
        """About how many characters the reply holds. Keep-alives and hollow chunks add nothing."""
        self.finish: str | None = None
        self._texts: dict[str, list[str]] = {}
        self._halves: dict[Literal["text", "reasoning"], str] = {}
        self._details: list[dict[str, Any]] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._usage: Usage | None = None

    def feed(self, chunk: Any) -> list[Delta]:
        if error := error_in(chunk):
            raise classify(error)
        choice = (chunk.get("choices") or [{}])[0]
        if error := choice.get("error"):
            raise classify(error)
        if usage := chunk.get("usage") or choice.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self._usage = _usage(usage)
        self.finish = choice.get("finish_reason") or self.finish
        delta = choice.get("delta") or {}
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        return [*self._add_reasoning(delta), *self._add_content(delta.get("content") or delta.get("refusal"))]

    def feed_whole(self, body: Any) -> list[Delta]:
        """Read an answer that was not streamed as if it were one chunk."""
        if not error_in(body):
            choice = body["choices"][0]
            message = choice["message"]
            calls = [{**call, "index": index} for index, call in enumerate(message.get("tool_calls") or ())]
            choice.update(delta={**message, "tool_calls": calls}, finish_reason=choice.get("finish_reason") or "stop")
        return self.feed(body)

    def flush(self) -> list[Delta]:
        """Give up on surrogate pairs whose second half never came."""
        kinds = [kind for kind, half in self._halves.items() if half]
        self._halves.clear()
        return [delta for kind in kinds for delta in self._add_text(kind, "\ufffd")]

    def reply(self) -> Reply:
        if self.finish is None:
            raise ProviderError("transient", "The model's reply broke off before its end.")
        if self.finish in ("error", "insufficient_system_resource"):
            raise ProviderError("transient", f"The provider gave up on the reply ({self.finish}).")
        if self.finish == "content_filter":
            raise ProviderError("rejected", "The provider's content filter stopped the reply.")
        cut_off = self.finish in ("length", "model_length")
        calls, malformed = _settle([] if cut_off else self._calls)
        message = Message(
            role="assistant",
            content="".join(self._texts.get("text", ())),
            tool_calls=calls or None,
            reasoning_content="".join(self._texts["reasoning"]) if "reasoning" in self._texts else None,
            reasoning_details=[_join_detail(detail) for detail in self._details] or None,
        )
        return Reply(message, self._usage, cut_off, malformed)

    def _add_content(self, content: Any, kind: Literal["text", "reasoning"] = "text") -> list[Delta]:
        if not isinstance(content, list):
            return self._add_text(kind, content) if content else []
        deltas = []
        for part in content:
            deltas += self._add_content(part.get("thinking"), "reasoning") + self._add_content(part.get("text"), kind)
        return deltas

    def _add_reasoning(self, delta: Any) -> list[Delta]:
        # OpenRouter gives the same words twice, as `reasoning` and in the details.
        detailed = "".join([self._add_detail(detail) for detail in delta.get("reasoning_details") or ()])
        if text := delta.get("reasoning_content") or delta.get("reasoning") or detailed:
            return self._add_text("reasoning", text)
        if delta.get("reasoning_content") == "":
            self._texts.setdefault("reasoning", [])
        return []

    def _add_text(self, kind: Literal["text", "reasoning"], text: str) -> list[Delta]:
        self.size += len(text)
        text = self._halves.pop(kind, "") + text
        if "\ud800" <= text[-1] <= "\udbff":
            text, self._halves[kind] = text[:-1], text[-1]
        text = _mend(text)
        self._texts.setdefault(kind, []).append(text)
        return [Delta(kind, text)] if text else []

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
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        index = part.get("index")
        call = self._continued(index, call_id)
        if call is None:
            self._calls.append(call := _Call())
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

    def _continued(self, index: int | None, call_id: str) -> _Call | None:
        """The call that a delta with this index and id adds to, or None if it starts one."""
        candidates = reversed(self._calls) if index is None else filter(None, [self._by_index.get(index)])
        return next((call for call in candidates if not call_id or call.id in (call_id, "")), None)


def _settle(parts: list[_Call]) -> tuple[list[ToolCall], dict[int, str]]:
    """Make each call valid to store and to send back."""
    calls: dict[str, ToolCall] = {}
    malformed = {}
    for position, part in enumerate(parts):
        call_id = _mend(part.id)
        if not 0 < len(call_id) <= 64 or call_id in calls:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
        arguments = _mend("".join(part.arguments)).strip() or "{}"
        if problem := _not_an_object(arguments):
            malformed[position] = (
                f"The call did not run: its arguments must be a JSON object, but {problem}. "
                f"They began: {headline(arguments, 200)}"
            )
            arguments = "{}"
        function = Function(name=_mend(part.name)[:128] or "unnamed", arguments=arguments)
        calls[call_id] = ToolCall(id=call_id, function=function, extra_content=_mend_json(part.extra_content))
    return list(calls.values()), malformed


def _not_an_object(arguments: str) -> str | None:
    try:
        value = from_json(arguments, allow_inf_nan=False)
    except ValueError as error:
        return f"they are not valid JSON ({error})"
    return None if isinstance(value, dict) else "they are another JSON value"


def _usage(usage: dict[str, Any]) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cached_tokens")
    return Usage(
        prompt_tokens=usage.get("prompt_tokens") or 0,
        cached_tokens=cached or 0,
        completion_tokens=usage.get("completion_tokens") or 0,
    )


def _join_detail(detail: dict[str, Any]) -> Any:
    return _mend_json({name: "".join(value) if name in _DETAIL_TEXTS else value for name, value in detail.items()})


def _mend(text: str) -> str:
    """Join the halves of surrogate pairs that arrived apart, and replace what cannot be stored."""
    if not text.isascii():
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return clean(text)


def _mend_json(value: Any) -> Any:
    return json.loads(_mend(json.dumps(value, ensure_ascii=False)))
