"""What differs between providers on the way out, as data."""

from dataclasses import dataclass
from typing import Literal

from perdure.errors import SettingsError
from perdure.settings import Api


@dataclass(frozen=True)
class Profile:
    hosts: tuple[str, ...] = ()
    """Domains that select this profile, with their subdomains."""
    api: Api = "chat_completions"
    """What is spoken to those hosts."""
    limit_field: str = "max_tokens"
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
    reports_cost: bool = False
    is_local: bool = False
    """Whether its models run on one's own machine, so that no list of prices or windows applies."""


PROFILES = {
    "generic": Profile(scope_header="x-session-affinity"),
    "openai": Profile(
        ("openai.com",),
        api="responses",
        limit_field="max_completion_tokens",
        scope_field="prompt_cache_key",
        call_ids=".{1,40}",
    ),
    "azure": Profile(
        ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        limit_field="max_completion_tokens",
        scope_field="prompt_cache_key",
        call_ids=".{1,40}",
    ),
    "openrouter": Profile(
        ("openrouter.ai",),
        scope_field="session_id",
        reasoning="details",
        caches_on_request=("anthropic/",),
        reports_cost=True,
    ),
    "anthropic": Profile(("anthropic.com",), api="messages", call_ids="[A-Za-z0-9_-]{1,64}"),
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
    "ollama": Profile(("ollama.com",), truncates=True, is_local=True),
    "vllm": Profile(reasoning="if given", alternates=True, is_local=True),
    "llama.cpp": Profile(reasoning="if given", alternates=True, is_local=True),
}


def choose(name: str | None, host: str) -> Profile:
    """The profile of this name, or else of this host."""
    if name is None:
        known = (each for each in PROFILES.values() for domain in each.hosts if f".{host}".endswith(f".{domain}"))
        return next(known, PROFILES["generic"])
    if name.lower() not in PROFILES:
        raise SettingsError(f"There is no provider {name!r}. Set PERDURE_PROVIDER to one of: {', '.join(PROFILES)}.")
    return PROFILES[name.lower()]
