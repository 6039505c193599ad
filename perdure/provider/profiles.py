"""What differs between providers on the way out, as data, and the pure function that applies it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from pydantic import JsonValue

from perdure.errors import SettingsError
from perdure.text import digest
from perdure.types.messages import Message, ToolCall


@dataclass(frozen=True)
class Profile:
    hosts: tuple[str, ...] = ()
    """Domains that select this profile, with their subdomains."""
    scope_field: str | None = None
    scope_header: str | None = None
    asks_for_usage: bool = True
    reasoning: Literal["never", "if given", "always", "details"] = "never"
    """When reasoning is sent back: as `reasoning_content`, or as `reasoning_details`."""
    signs_calls: bool = False
    call_ids: str = ".{1,64}"
    """The call ids that it accepts. Any other is sent as a hash."""
    alternates: bool = False
    """Whether a user message must follow an assistant message."""
    caches_on_request: tuple[str, ...] = ()
    """How the names begin of the models that cache only when sent `cache_control`."""
    truncates: bool = False
    """Whether it silently drops the part of a prompt that does not fit."""


PROFILES = {
    "generic": Profile(scope_header="x-session-affinity"),
    "openai": Profile(("openai.com",), scope_field="prompt_cache_key", call_ids=".{1,40}"),
    "azure": Profile(
        ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        scope_field="prompt_cache_key",
        call_ids=".{1,40}",
    ),
    "openrouter": Profile(
        ("openrouter.ai",),
        scope_field="session_id",
        reasoning="details",
        caches_on_request=("anthropic/",),
    ),
    "anthropic": Profile(("anthropic.com",), call_ids="[A-Za-z0-9_-]{1,64}"),
    "gemini": Profile(("googleapis.com",), signs_calls=True),
    "xai": Profile(("x.ai",), scope_header="x-grok-conv-id"),
    "deepseek": Profile(("deepseek.com",), reasoning="always"),
    "kimi": Profile(("moonshot.ai", "moonshot.cn", "kimi.com"), scope_field="prompt_cache_key", reasoning="always"),
    "glm": Profile(("z.ai", "bigmodel.cn"), reasoning="if given"),
    "mistral": Profile(
        ("mistral.ai",),
        scope_field="prompt_cache_key",
        asks_for_usage=False,
        call_ids="[A-Za-z0-9]{9}",
        alternates=True,
    ),
    "groq": Profile(("groq.com",)),
    "ollama": Profile(("ollama.com",), truncates=True),
    "vllm": Profile(reasoning="if given", alternates=True),
    "llama.cpp": Profile(reasoning="if given", alternates=True),
}

_BRIDGE = Message(role="assistant", content="Noted.")
_UNSIGNED: dict[str, JsonValue] = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def choose(name: str | None, host: str) -> Profile:
    """The profile of this name, or else of this host."""
    if name is None:
        known = (each for each in PROFILES.values() for domain in each.hosts if f".{host}".endswith(f".{domain}"))
        return next(known, PROFILES["generic"])
    if name.lower() not in PROFILES:
        raise SettingsError(f"There is no provider {name!r}. Set PERDURE_PROVIDER to one of: {', '.join(PROFILES)}.")
    return PROFILES[name.lower()]


def encode(profile: Profile, messages: Sequence[Message], after: Message | None) -> bytes:
    return b"".join(b"," + to_json(_spell(profile, message)) for message in _bridged(profile, messages, after))


def to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _bridged(profile: Profile, messages: Sequence[Message], after: Message | None) -> Iterator[Message]:
    for before, message in pairwise([after or _BRIDGE, *messages]):
        if profile.alternates and message.role == "user" and before.role != "assistant":
            yield _BRIDGE
        yield message


def _spell(profile: Profile, message: Message) -> dict[str, object]:
    spelled: dict[str, object] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        spelled["tool_calls"] = [_spell_call(profile, call, index) for index, call in enumerate(message.tool_calls)]
    if message.tool_call_id is not None:
        spelled["tool_call_id"] = _call_id(profile, message.tool_call_id)
    if profile.reasoning in ("if given", "always") and message.reasoning_content is not None:
        spelled["reasoning_content"] = message.reasoning_content
    elif profile.reasoning == "always" and message.role == "assistant":
        spelled["reasoning_content"] = " "
    elif profile.reasoning == "details" and message.reasoning_details:
        spelled["reasoning_details"] = _sorted(list(message.reasoning_details))
    return spelled


def _spell_call(profile: Profile, call: ToolCall, index: int) -> dict[str, object]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    spelled: dict[str, object] = {"id": _call_id(profile, call.id), "type": "function", "function": function}
    if profile.signs_calls and (call.extra_content or index == 0):
        spelled["extra_content"] = _sorted(call.extra_content or _UNSIGNED)
    return spelled


def _call_id(profile: Profile, stored: str) -> str:
    return stored if re.fullmatch(profile.call_ids, stored) else digest(stored)[:9]


def _sorted(value: JsonValue) -> object:
    """A trip through Temporal or the store may reorder keys, and the same message must give the same bytes."""
    return json.loads(json.dumps(value, sort_keys=True))
