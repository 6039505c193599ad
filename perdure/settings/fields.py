"""Every setting. `loading.py` says which source wins."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationInfo,
    field_validator,
)

from perdure.errors import SettingsError
from perdure.settings.parsing import (
    Api,
    Effort,
    FromJson,
    Header,
    Headers,
    Hosts,
    Location,
    Locations,
    Names,
    Rules,
    Url,
    check_url,
    is_secret,
    split_names,
    webhook_key,
)
from perdure.settings.secrets import fetched_keys, is_secret_variable, to_redact
from perdure.settings.sources import default_home
from perdure.types.agents import AgentName, AgentSpec, HookPoint, HookSpec
from perdure.types.requests import Count, Dollars, Limits, Line, Metadata, Prose, Protected, Seconds, UserText
from perdure.types.schemas import checked
from perdure.types.tenants import TENANTS_FOLDER, TenantName

EMBEDDED = "embedded"
SYSTEM_PROMPT = (
    "You are a capable assistant. Use the tools when a task needs them; paths are relative to the workspace. "
    "When the task is done, answer plainly."
)


def _takes_its_commands_along() -> bool:
    """Tell whether this is the main process of a container or a systemd unit, whose end kills all the others."""
    return os.getpid() == 1 or os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())


_CONFIG = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True)


class Prices(BaseModel):
    """Dollars for a million tokens. A cache's reads and writes cost as much as other input unless they are given."""

    model_config = _CONFIG

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelSettings(BaseModel):
    """A model and its endpoint: the default one, or a `[models.NAME]`."""

    model_config = _CONFIG

    model: str = EMBEDDED
    """The model's name, or a name from `models`. `embedded` runs a small open model on this machine."""
    base_url: Url | None = None
    """The endpoint, with its `/v1`. The default is Anthropic for a Claude model, else OpenAI. A `user:password@` in it
    is sent as Basic auth, in place of the key.
    """
    api: Api | None = None
    """`chat_completions`, `responses` or `messages`. The default comes from the URL and the model. An endpoint that
    rejects chat/completions by naming the Responses API is asked in that from then on.
    """
    api_key: Header | None = Field(default=None, repr=False)
    """The endpoint's key. With a model and no URL: `ANTHROPIC_API_KEY` or `OPENAI_API_KEY`."""
    api_key_command: str | None = Field(default=None, repr=False)
    """A shell command that prints the key, in place of `api_key`. It runs in the settings' folder when the key is first
    needed, and again when the key is refused. If it fails or takes over a minute, the turn pauses as `auth`.
    """
    provider: str | None = None
    """Whose dialect to speak. The default comes from the URL's host, else `generic`."""
    headers: Annotated[dict[Header, Header], FromJson] = Field(default={}, repr=False)
    """More headers for each model request."""
    extra_body: Annotated[dict[str, JsonValue], FromJson] = {}
    """More fields for each model request, such as `temperature`. A `null` leaves that field out."""
    reasoning_effort: Effort | None = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. The default is the provider's. For Claude it turns
    on adaptive thinking or, up to Claude 4.5, a thinking budget.
    """
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    """The limit on one reply. The default is the provider's or, in the Messages API, the model's own limit up to a
    sixth of a known window.
    """
    context_tokens: Annotated[int, Field(ge=256)] | None = None
    """The model's window. The default is what the endpoint or the price list says, else a guess of 128000. Anthropic,
    OpenRouter, Mistral, Gemini, Groq, vLLM, llama.cpp and Ollama say.
    """
    prices: Annotated[Prices | None, FromJson] = None
    """`input`, `output`, `cache_read` and `cache_write`, in dollars for a million tokens. The default is looked up. A
    write to a one-hour or twelve-hour cache costs twice plain input, and Anthropic's US-only inference a tenth more.
    """
    requests_per_minute: Annotated[Count, Field(ge=1)] | None = None
    """How often the model may be asked, by all the workers of a store together. Calls are spaced evenly."""
    tokens_per_minute: Annotated[Count, Field(ge=1)] | None = None
    """How many prompt and completion tokens they may use. A call counts with a guess, which its reply corrects."""
    fallback: Names = []
    """Names from `models` to ask, in order: at once when the quota is used up, and in an outage after 3 failed
    attempts, or after `retry_for` if that is sooner. A fallback's own fallbacks come last.
    """


class HookSettings(HookSpec, frozen=True):
    """A `[[hooks]]`."""

    model_config = _CONFIG

    on: HookPoint
    command: Line


class AgentSettings(AgentSpec, frozen=True):
    """An `[agents.NAME]`."""

    model_config = _CONFIG

    tools: Names = Field(default=[])
    delegates: Names = Field(default=[])
    output_schema: Annotated[dict[str, JsonValue], FromJson, AfterValidator(checked)] | None = None
    hooks: list[HookSettings] = Field(default=[])


def _by_path(when: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """TOML reads `sender.type = "User"` as a table in a table."""
    flat: dict[str, JsonValue] = {}
    for name, value in when.items():
        inner = _by_path(value) if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{path}": each for path, each in inner.items()}
    return flat


class TriggerSettings(Limits, frozen=True):
    """A `[triggers.NAME]`. Only `message`, `conversation_id` and the texts of `metadata` are templates."""

    model_config = _CONFIG

    secret: str = Field(min_length=8, repr=False)
    """The sender's secret, or `${VARIABLE}`."""
    signature: Literal["standard", "github"] = "standard"
    """`standard` is Standard Webhooks, with a timestamp within five minutes. `github` is `X-Hub-Signature-256`. There
    is no unsigned mode.
    """
    when: Annotated[dict[str, JsonValue], AfterValidator(_by_path)] = Field(default={})
    """Each field must have this value, or one of these. Any other event gets 204. `github_event` is GitHub's header."""
    message: UserText
    """A template over the event. An event that lacks a field gets 422, unless that is written `{field?}`."""
    conversation_id: Line | None = None
    """A template too. The id begins with the trigger's name."""
    metadata: Metadata = Field(default={})
    """Its texts are templates too."""
    tenant: TenantName | None = None
    agent: Line | None = None
    model: Line | None = None
    system_prompt: Prose | None = None
    output_schema: Annotated[dict[str, JsonValue], FromJson, AfterValidator(checked)] | None = None
    tools: Names | None = None
    workspace: Line | None = None
    isolated: bool = False
    approval: Literal["ask", "auto", "sandbox"] | None = None
    until: Line | None = None
    protect: Protected | None = None

    @property
    def unset_variable(self) -> str | None:
        """The variable that a `secret` of `${VARIABLE}` names, for as long as its value has not been put in."""
        found = re.fullmatch(r"\$\{(\w+)\}", self.secret)
        return found[1] if found else None

    def check_secret(self, name: str) -> None:
        if variable := self.unset_variable:
            raise SettingsError(f"triggers.{name}.secret: set the variable {variable}, in the environment or in .env.")
        try:
            if self.signature == "standard":
                webhook_key(self.secret)
        except ValueError as error:
            raise SettingsError(f"triggers.{name}.secret: {error}") from None


class Settings(ModelSettings):
    """Every setting. `Settings.load()` reads them from the environment and the project's files."""

    home: Location = Field(default_factory=default_home)
    """All local state. The default is in the user's state folder, one for each project."""
    workspace: Location = Field(default_factory=Path.cwd)
    """Where tools work. The default is the project's root for a command, and the current folder for a service."""
    database_url: str | None = Field(default=None, repr=False)
    """`postgresql://…`. The default is SQLite in the home."""
    event_retention: Seconds = 7 * 86400
    """How long an ended turn keeps its events and receipts. Its messages, answer and ending stay."""
    conversation_retention: Annotated[Seconds, Field(gt=0)] | None = None
    """How long a conversation may be idle before it is deleted. The default is for ever."""

    models: Annotated[dict[str, ModelSettings], FromJson] = Field(default={}, repr=False)
    """More models by name. Each takes the settings from `model` to `fallback`. It inherits `reasoning_effort` and
    `max_output_tokens`, and never a key, a header or a body field.
    """
    system_prompt: str = SYSTEM_PROMPT
    """The system prompt. The default is a short one on how to work, with the project's notes and skills. Without the
    built-in tools, or for the embedded model, it is two sentences.
    """
    retry_for: Seconds = 600
    """How long a failing model call is retried before the turn pauses."""
    retry_paused_after: Annotated[Seconds, Field(gt=0)] = 240
    """About how long a turn that an outage paused waits before it tries again by itself."""
    stall_timeout: Annotated[Seconds, Field(gt=0)] = 300
    """The longest wait for the model's next real delta."""
    first_delta_timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """The same for its first delta, and while it reasons unseen. The default is six times `stall_timeout`."""

    tools: Names = []
    """Modules or `.py` files that define tools or agents."""
    agents: Annotated[dict[AgentName, AgentSettings], FromJson] = {}
    """Agents by name. Each takes the fields of `Agent`, with `output_schema` in place of `output`, and no `skills`."""
    deps: str | None = None
    """`module:name` of what tools and hooks get as `context.deps`, where no program has given any."""
    hooks: Annotated[list[HookSettings], FromJson] = []
    """Commands that run at fixed points of each turn, each with `on`, `command`, and perhaps `match` and `timeout`."""
    builtin_tools: Names | None = None
    """The built-in tools to offer, or `all`. The default is all of them, or none if you have tools of your own."""
    snapshots: bool = True
    """Take snapshots of the workspace around each call that can change it. A turn without `shell`, `write_file` and
    `edit_file` takes them only if you set this. An isolated turn always does.
    """
    read_paths: Locations = []
    """Folders outside the workspace that the file tools may read, such as a virtual environment."""
    mcp_servers: Annotated[dict[str, dict[str, JsonValue]], FromJson] = Field(default={}, repr=False)
    """MCP servers by name."""
    mcp_config: Location | None = None
    """A JSON file with an `mcpServers` or `servers` object."""
    approval: Literal["ask", "auto", "sandbox"] = "ask"
    """Whether tools with side effects wait for an approval: `ask`, `auto` or `sandbox`."""
    approvals: Annotated[dict[str, Literal["auto", "ask", "operator"]], FromJson] = {}
    """`auto`, `ask` or `operator` for single tools, by name."""
    allow: Rules = []
    """Rules for calls that need not ask, such as `shell(pytest *)`."""
    deny: Rules = []
    """Rules for calls that never run, such as `edit_file(vendor/*)`."""
    writable_paths: Locations = []
    """Folders outside the workspace that the file tools and a sandboxed command may write."""
    allowed_hosts: Hosts = []
    """Hosts for sandboxed commands and `web_fetch`: `name`, `*.name`, `name:port`, or `pypi` or `npm` for an index."""
    setup: str | None = None
    """A shell command that prepares an isolated copy, before the model's first call and after a rebuild. It runs in the
    sandbox if there is one, for up to an hour. If it fails, the turn pauses with its output.
    """
    bwrap_binary: Location | None = None
    """The sandbox's `bwrap` program. The default is a tested version, from the user's cache, PATH or conda-forge."""

    notify: str | None = None
    """A shell command that gets each change as JSON on stdin. It runs in the settings' folder, outside any sandbox, and
    exits with 0 once it has taken the change.
    """
    webhook_url: str | None = Field(default=None, repr=False)
    """Where to POST each change, signed as Standard Webhooks. Any 2xx takes the change."""
    webhook_secret: str | None = Field(default=None, repr=False, validate_default=True)
    """The secret to sign with: `whsec_` and base64."""
    triggers: Annotated[dict[AgentName, TriggerSettings], FromJson] = Field(default={}, repr=False)
    """The events that start a turn at `serve`, by name."""
    public_url: str | None = None
    """Where other systems reach `serve`, for callbacks. The default is its own address."""
    approval_timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """How long an approval stays open. The default is for ever."""

    until: Line | None = None
    """A shell command that must exit with 0 for a turn to complete."""
    protect: Annotated[Protected, BeforeValidator(split_names)] = []
    """Files, folders or patterns such as `**/conftest.py` that a turn must leave as they are, for it to complete. A
    folder that git ignores cannot be protected.
    """
    max_checks: Count = 10
    """How often a turn's check may fail; 0 is no limit."""
    max_steps: Count = 200
    """A turn's limit on steps; 0 is none. In a turn with a check, the default counts from the last check that found new
    work.
    """
    max_tokens: Count = 0
    """A turn's limit on prompt and completion tokens, with its children's; 0 is none."""
    max_seconds: Seconds = 0
    """A turn's limit on the time since it began to run; 0 is none."""
    max_cost: Dollars = 0
    """A turn's limit in dollars, with its children's; 0 is none. It needs prices for the model and its fallbacks, and
    also ends a turn whose cost becomes unknown.
    """
    max_children: Count = 32
    """How many tasks one turn may delegate."""
    max_depth: Annotated[Count, Field(ge=1)] = 2
    """How deep delegated tasks may nest."""
    max_concurrent: Annotated[Count, Field(ge=1)] = 64
    """Turns that run at once, across all the processes of a task queue."""
    max_pending: Count = 1024
    """Turns that wait, across all the processes of a task queue. One conversation may fill half of these places."""
    max_concurrent_per_tenant: Annotated[Count, Field(ge=1)] | None = None
    """Turns of one tenant that run at once, across all processes."""
    max_pending_per_tenant: Count | None = None
    """Turns of one tenant that wait. The default is half of `max_pending`."""
    max_daily_cost_per_tenant: Dollars = 0
    """Dollars that a tenant may spend in a day, by UTC, before its turns pause and new ones are refused; 0 is none. The
    lowest that is set on any live worker, or on the process that accepted the turn, holds. To raise it, restart each of
    those.
    """

    temporal_address: str | None = None
    """Temporal's `host:port`. The default is an embedded server."""
    temporal_ui_url: Url | None = None
    """Where that cluster's UI is, for links."""
    temporal_env: dict[str, str] = Field(default={}, repr=False)
    """The other `TEMPORAL_*` variables, for the SDK's `envconfig`."""
    temporal_plugins: Names = []
    """`module:name` of each Temporal client plugin to add, such as tracing or a payload codec."""
    task_queue: str = "perdure"
    """The Temporal task queue."""
    temporal_binary: Location | None = None
    """The `temporal` program to embed. The default is a tested version, from the user's cache, PATH or conda-forge."""
    ollama_binary: Location | None = None
    """The `ollama` program to embed, found likewise."""
    embedded_model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    """The Hugging Face repository of the embedded model: a member of the SmolLM2 family."""

    shutdown_grace: Seconds = 10
    """How long a draining worker waits for calls that can be repeated."""
    drain_waits_for_commands: bool = Field(default_factory=_takes_its_commands_along)
    """Make a draining worker wait for its commands. The default is on as a container's or a unit's main process."""
    token: Header | None = Field(default=None, repr=False)
    """The HTTP bearer token. The default is made on first start, in the home. Servers with different homes need the
    setting.
    """
    other_tokens: Headers = Field(default=[], repr=False)
    """More tokens that are accepted as the main one, while it is being changed."""
    secret_variables: Names = Field(default=[], alias="secrets")
    """Names of variables that are secrets, though neither their names nor their values look it."""
    allowed_origins: Names = []
    """Other web origins that may call the HTTP API."""
    log_format: Literal["text", "json"] = "text"
    """How `serve` and `worker` write their logs: `text` or `json`."""

    _dotenv_secrets: list[str] = []
    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _started_in: Path = PrivateAttr(default_factory=Path.cwd)
    _is_terminal: bool = PrivateAttr(default=False)
    _environment: Mapping[str, str] | None = PrivateAttr(default=None)
    _more_credentials: Sequence[str] = PrivateAttr(default=())

    @field_validator("webhook_url", "public_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        """Check the URL, and keep its last slash, since redirects are not followed."""
        try:
            return None if url is None else check_url(url) and url
        except ValueError:
            raise ValueError("must be a URL such as https://example.com/hooks/perdure") from None

    @field_validator("webhook_secret")
    @classmethod
    def _can_sign(cls, secret: str | None, given: ValidationInfo) -> str | None:
        if secret or given.data.get("webhook_url"):
            webhook_key(secret or "")
        return secret

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the user's file, the project's `perdure.toml` and `.env`, and the environment, under `flags`.

        A flag that is None is not given.
        """
        from perdure.settings.loading import load

        return load(cls, flags, is_terminal=False)

    def as_seen_from(
        self,
        folder: Path,
        started_in: Path,
        environment: Mapping[str, str],
        credentials: Sequence[str],
        secrets: list[str],
    ) -> Self:
        """Return a copy for a turn that was started elsewhere. This process's `credentials` stay secret in it too."""
        copy = self.model_copy()
        copy._folder, copy._started_in, copy._environment, copy._is_terminal = folder, started_in, environment, True
        copy._more_credentials, copy._dotenv_secrets = credentials, secrets
        return copy

    @property
    def folder(self) -> Path:
        """The project's root, whose settings these are."""
        return self._folder

    @property
    def started_in(self) -> Path:
        """The folder in which the command was typed: the project's root, or one inside it."""
        return self._started_in

    @property
    def is_terminal(self) -> bool:
        """Whether these are for a developer's own turns, and not for those of a service."""
        return self._is_terminal

    @property
    def adds_built_in_tools(self) -> bool:
        """Whether MCP servers add to the built-in tools, and do not take their place."""
        return self.is_terminal and self.builtin_tools is None and not self.tools

    @property
    def environment(self) -> Mapping[str, str]:
        """The environment of this process or, for a turn that was started from a terminal, of that terminal."""
        return os.environ if self._environment is None else self._environment

    @property
    def outlets(self) -> list[str]:
        return [name for name, is_set in (("notify", self.notify), ("webhook", self.webhook_url)) if is_set]

    @property
    def store_url(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'perdure.db'}"

    def workspace_of(self, tenant: str | None) -> Path:
        return self.workspace / TENANTS_FOLDER / tenant if tenant else self.workspace

    @property
    def uses_temporal_profile(self) -> bool:
        return bool(self.temporal_env.keys() & {"TEMPORAL_PROFILE", "TEMPORAL_CONFIG_FILE"})

    @property
    def has_cluster(self) -> bool:
        """False if Temporal is embedded."""
        return bool(self.temporal_address) or self.uses_temporal_profile

    @property
    def secrets(self) -> list[str]:
        """Values to keep out of histories, logs and events."""
        named, own = tuple(self.secret_variables), tuple(getattr(os.environ, "_data", os.environ).items())
        found = (*to_redact(own, named), *to_redact(tuple((self._environment or {}).items()), named))
        return sorted({*self.credentials, *self._dotenv_secrets, *found}, key=len, reverse=True)

    def is_secret_variable(self, name: str, value: str) -> bool:
        """Tell whether a variable is a secret, by the usual rule or by the setting `secrets`."""
        return name in self.secret_variables or is_secret_variable(name, value)

    @property
    def credentials(self) -> list[str]:
        """perdure's own secrets, which no command gets. Short ones are placeholders such as `none`."""
        models = [self, *self.models.values()]
        named = [*(header for each in models for header in each.headers.items()), *self.temporal_env.items()]
        urls = [self.database_url, self.webhook_url, *(each.base_url for each in models)]
        values = [
            *(each.api_key for each in models),
            *(each.secret for each in self.triggers.values() if not each.unset_variable),
            *(self.webhook_secret, *self._more_credentials, *self.other_tokens, *fetched_keys),
            *(self.token, self._made_token(), os.environ.get("OPENAI_API_KEY"), os.environ.get("ANTHROPIC_API_KEY")),
            *(unquote(urlsplit(url).password or "") for url in urls if url),
            *(value.removeprefix("Bearer ") for name, value in named if is_secret(name)),
        ]
        return [value for value in values if value and len(value) >= 8]

    def _made_token(self) -> str | None:
        """Read the home's HTTP token. A server may make it long after this process has started."""
        try:
            return (self.home / "token").read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeDecodeError):
            return None
