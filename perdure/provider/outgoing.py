"""The transcript on its way out: made fit for one model, a step at a time, and encoded only once."""

import base64
import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from perdure.provider.omissions import REASONING, Omitted, mark_of
from perdure.provider.profiles import Profile
from perdure.provider.types import Ask, Model
from perdure.text import digest
from perdure.types.messages import AttachmentRef, Block, Function, Message, ToolCall

MAX_CACHED_BYTES = 64 * 2**20
_NOT_IN_A_NAME = re.compile("[^A-Za-z0-9_-]")
_STRICT_IDS = "[A-Za-z0-9_-]{1,64}"

_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))

Json = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """The model's messages and all that follows up to its next one. An API writes each step by itself."""

    messages: list[Message]
    files: dict[str, str]
    """Their attachments in base64, by hash."""
    is_first: bool
    ends_a_request: bool
    """Whether this request or the one before it ends here, and a provider's cache should be told so."""

    def data_url(self, file: AttachmentRef) -> str:
        return f"data:{file.media_type};base64,{self.files[file.hash]}"


@dataclass
class _Prefix:
    first: Message
    omitted: Omitted
    last: Message | None = None
    length: int = 0
    encoded: bytearray = field(default_factory=bytearray)
    calls: dict[str, str] = field(default_factory=dict)
    """Where each call id was first used."""

    def begins(self, ask: Ask, omitted: Omitted) -> bool:
        fits = 0 < self.length < len(ask.messages) and ask.messages[self.length - 1] is self.last
        return fits and omitted == self.omitted


class Transcripts:
    """Keeps the encoded start of each transcript under way, so that a step costs only what is new."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[tuple[str, int], _Prefix] = OrderedDict()
        self._bytes = 0

    async def encode(
        self, ask: Ask, model: Model, omitted: Omitted, write: Callable[[Step, Profile], Iterable[Json]], caches: bool
    ) -> list[bytes | bytearray]:
        """Return pieces to be joined at once, which hold a comma and the JSON for each item of the API's list."""
        messages = ask.messages
        key = model.name, id(messages[0])  # the prefix holds that message, so nothing else can get its id
        prefix = self._take(key)
        if not (prefix and prefix.begins(ask, omitted)):
            prefix = _Prefix(messages[0], omitted)
        starts = [
            at for at in range(prefix.length + 1, len(messages)) if _starts_a_step(messages[at - 1], messages[at])
        ]
        spans = list(pairwise([prefix.length, *starts, len(messages)]))
        tail: list[bytes] = []
        for span in spans:
            is_recent = span in spans[-2 if caches else -1 :]  # a later request moves the marks for the cache
            fitted, files = await _fit(ask, model, omitted, range(*span), prefix.calls)
            step = Step(fitted, files, span[0] == 0, is_recent and caches)
            encoded = b"".join(b"," + to_json(item) for item in write(step, model.profile))
            if is_recent:
                tail.append(encoded)
            else:
                prefix.encoded += encoded
                prefix.length, prefix.last = span[1], messages[span[1] - 1]
        if prefix.length:
            self._keep(key, prefix)
        return [prefix.encoded, *tail]

    def _take(self, key: tuple[str, int]) -> _Prefix | None:
        if prefix := self._prefixes.pop(key, None):
            self._bytes -= _weight(prefix)
        return prefix

    def _keep(self, key: tuple[str, int], prefix: _Prefix) -> None:
        self._take(key)
        self._prefixes[key] = prefix
        self._bytes += _weight(prefix)
        while self._bytes > MAX_CACHED_BYTES:
            self._take(next(iter(self._prefixes)))


def in_order(message: Message) -> Iterator[tuple[Block, str | ToolCall | None]]:
    """Yield a reply's parts as they came, less blank text and reasoning that led to nothing, which no API takes."""
    blocks, calls, text = list(message.blocks or ()), list(message.tool_calls or ()), message.content
    if not any(block.kind == "text" for block in blocks):
        blocks.insert(next((at for at, b in enumerate(blocks) if b.kind == "call"), len(blocks)), Block(kind="text"))
    last_text = [block for block in blocks if block.kind == "text"][-1]
    thoughts: list[Block] = []
    for block in [*blocks, *[Block(kind="call")] * len(calls)]:
        part: str | ToolCall | None = None
        if block.kind == "reasoning":
            thoughts.append(block)
        elif block.kind == "call":
            part = calls.pop(0) if calls else None
        else:
            length = len(text) if block is last_text else block.length
            part, text = text[:length] if text[:length].strip() else None, text[length:]
        if part:
            yield from ((thought, None) for thought in thoughts)
            yield block, part
            thoughts = []


def to_json(value: object) -> bytes:
    return _COMPACT.encode(value).encode(errors="replace")


def in_fixed_order(value: object) -> Any:
    """Sort an object's keys. The store may reorder them, and the same message must give the same bytes."""
    return json.loads(json.dumps(value, sort_keys=True))


def _weight(prefix: _Prefix) -> int:
    return len(prefix.encoded) + 200 * len(prefix.calls) + 4096


def _starts_a_step(before: Message, message: Message) -> bool:
    return message.role == "assistant" and before.role != "assistant"


async def _fit(
    ask: Ask, model: Model, omitted: Omitted, span: range, used: dict[str, str]
) -> tuple[list[Message], dict[str, str]]:
    """Return these messages with ids that the model accepts, and without what it must not be sent."""
    fitted, awaited = [], []
    files: dict[str, str] = {}
    for at in span:
        message = ask.messages[at]
        changes: Json = {}
        is_theirs = message.origin in (model.origin, None) and at >= omitted.get(REASONING, 0)
        if not is_theirs:
            changes |= {"blocks": None, "reasoning_details": None}
        if message.tool_calls:
            changes["tool_calls"] = [
                ToolCall(
                    id=_call_id(model, call.id, f"{at}.{position}", used),
                    function=Function(
                        name=_NOT_IN_A_NAME.sub("_", call.function.name)[:64], arguments=call.function.arguments
                    ),
                    extra_content=call.extra_content if is_theirs else None,
                )
                for position, call in enumerate(message.tool_calls)
            ]
            awaited = [call.id for call in reversed(changes["tool_calls"])]
        if message.role == "tool" and awaited:
            changes["tool_call_id"] = awaited.pop()
        if message.attachments:
            changes |= await _attach(ask, at, omitted, files)
        fitted.append(message.model_copy(update=changes) if changes else message)
    return fitted, files


async def _attach(ask: Ask, at: int, omitted: Omitted, files: dict[str, str]) -> Json:
    """Return a message's changes for its attachments. A text file joins its text, which every model can read."""
    message, shown, notes = ask.messages[at], [], []
    for file in message.attachments or ():
        data = await ask.load(file.hash) if at >= omitted.get(mark_of(file), 0) else None
        if data is None:
            notes.append(f"[perdure] {file.name} ({file.media_type}) is attached here, but you cannot be shown it.")
        elif file.media_type.startswith("text/"):
            notes.append(f"[Attached: {file.name}]\n{data.decode('utf-8-sig', 'replace')}\n[End of {file.name}]")
        else:
            files[file.hash] = base64.b64encode(data).decode()
            shown.append(file)
            if message.role == "user":  # some servers drop what their model cannot see, without a word
                notes.append(f"[Attached: {file.name}. If you cannot see it, say so.]")
    return {"attachments": shown, "content": "\n\n".join(filter(None, [message.content, *notes]))}


def _call_id(model: Model, stored: str, place: str, used: dict[str, str]) -> str:
    """Return an id that the API accepts. Some providers reuse ids, which only chat/completions allows."""
    if model.api == "chat_completions":
        return stored if re.fullmatch(model.profile.call_ids, stored) else digest(stored)[:9]
    fits = re.fullmatch(_STRICT_IDS, stored) and used.setdefault(stored, place) == place
    return stored if fits else f"call_{digest(stored, place)[:24]}"
