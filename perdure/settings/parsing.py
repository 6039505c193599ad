"""Reading settings: from `perdure.toml`, `.env`, the environment and a vendor's variables, as people type them."""

import base64
import binascii
import difflib
import hmac
import io
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from dotenv.parser import parse_stream
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from perdure.errors import SettingsError
from perdure.settings.secrets import is_secret_file
from perdure.text import decode

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com/v1"
_TEMPORAL_SIBLINGS = [
    *("namespace", "api_key", "profile", "config_file", "tls", "tls_server_name", "tls_disable_host_verification"),
    *(f"tls_{part}_{form}" for part in ("client_cert", "client_key", "server_ca_cert") for form in ("path", "data")),
]
_OURS = r"^[ \t]*(?:export[ \t]+)?(?:PERDURE_|(?:TEMPORAL_\w+|(?:OPENAI|ANTHROPIC)_(?:API_KEY|BASE_URL))[ \t]*=)"


def read_text(path: Path, errors: str = "strict") -> str:
    """Return the text of a file that a person wrote."""
    try:
        return io.StringIO(decode(path.read_bytes(), errors), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SettingsError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


class Entry(NamedTuple):
    """One setting as it was given, with the place to name in an error."""

    name: str
    value: Any
    origin: str
    folder: Path | None = None
    """What its relative paths start from, if not the current folder."""


def vendor_url(model: str) -> str:
    return ANTHROPIC_URL if model.startswith("claude") else OPENAI_URL


def vendor_defaults(model: str, url: object, variables: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the defaults that a vendor's own variables give a model. Its key goes to no URL but its own."""
    if url is not None:
        name = {OPENAI_URL: "OPENAI_API_KEY", ANTHROPIC_URL: "ANTHROPIC_API_KEY"}.get(str(url).rstrip("/"), "")
        return {"api_key": variables[name]} if name in variables else {}
    # OPENAI_BASE_URL is a gateway, and those serve Claude too.
    url = OPENAI_URL if "OPENAI_BASE_URL" in variables else vendor_url(model)
    vendor = "ANTHROPIC" if url == ANTHROPIC_URL else "OPENAI"
    found = {name: entry for name in ("base_url", "api_key") if (entry := variables.get(f"{vendor}_{name.upper()}"))}
    if vendor == "ANTHROPIC" and (entry := found.get("base_url")):  # by custom, it has no /v1
        found["base_url"] = entry._replace(value=entry.value.rstrip("/").removesuffix("/v1") + "/v1")
        found["api"] = entry._replace(value="messages")
    return {"base_url": Entry("base_url", url, "the model's name"), **found}


def toml_entries(path: Path, names: list[str]) -> Iterator[Entry]:
    text = read_text(path) if path.is_file() else ""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem = str(error).replace("end of document", f"the end of line {len(text.splitlines())}")
        raise SettingsError(f'{path}: {problem}. Write each setting as name = "value".') from None
    for name, value in table.items():
        found = re.search(rf"^[ \t\[\"']*{re.escape(name)}\b", text, re.MULTILINE)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        yield _known(Entry(name, value, f"{path}, line {line}"), names)


def dotenv_entries(path: Path) -> Iterator[Entry]:
    """Yield a file's variables. It is often an application's too, so only a fault in a line of ours is an error."""
    for binding in parse_stream(io.StringIO(read_text(path, "replace") if path.is_file() else "")):
        # The parser counts from the blank lines before a binding.
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        ours = len(re.findall(_OURS, text, re.MULTILINE | re.IGNORECASE))
        is_ours = bool(re.match(_OURS, text.lstrip(), re.IGNORECASE))
        if ours and (binding.error or binding.value is None or ours > is_ours):  # an open quote may swallow one
            raise SettingsError(f"{path}, line {line}: write each setting as NAME=value, and close its quotes.")
        if is_ours and "\ufffd" in (binding.value or ""):
            raise SettingsError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.")
        if binding.key and binding.value and binding.value.strip():
            yield Entry(binding.key.upper(), binding.value.strip(), f"{path}, line {line}")


def secret_file_variables(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield what the folder's `.env.local` and its like set. Other programs read them, so a fault is no error."""
    for path in folder.glob("*.env*"):
        with suppress(SettingsError):
            text = read_text(path, "replace") if is_secret_file(path.name) and path.is_file() else ""
            yield from ((each.key, each.value) for each in parse_stream(io.StringIO(text)) if each.key and each.value)


def among(variables: list[Entry], names: list[str], *, strict: bool) -> Iterator[Entry]:
    """Yield the variables that are settings. Only a file is `strict`: orchestrators set such as PERDURE_PORT."""
    for variable in variables:
        entry = variable._replace(name=variable.name.lower().removeprefix("perdure_"))
        if variable.name.startswith("TEMPORAL_") and entry.name != "temporal_env":
            yield entry
        elif variable.name.startswith("PERDURE_") and (strict or _is_meant_as(entry.name, names)):
            yield _known(entry, names)


def _is_meant_as(given: str, names: list[str]) -> bool:
    """Tell whether a name is a setting's, or a slip for one. To ignore PERDURE_DENNY would drop a guard."""
    is_close = bool(difflib.get_close_matches(given, names, 1, 0.88))
    return is_close or any(sorted(given) == sorted(name) for name in names)


def _known(entry: Entry, settings: list[str]) -> Entry:
    names = [*settings, *(f"temporal_{name}" for name in _TEMPORAL_SIBLINGS)]
    if entry.name not in names:
        nearest = difflib.get_close_matches(entry.name.lower().removeprefix("perdure_"), names, n=1, cutoff=0)[0]
        raise SettingsError(f"{entry.origin}: there is no setting {entry.name!r}. Did you mean {nearest!r}?")
    return entry


# The kinds of value that settings have.


def split_names(value: object) -> object:
    if isinstance(value, str) and value.startswith('["'):
        return _parse_json(value)
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f'must be JSON, such as {{"name": "value"}}; look at its character {error.pos + 1}') from None


def check_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as https://api.openai.com/v1")
    return value.rstrip("/")


def _header(value: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise ValueError("must be printable ASCII, since it is sent in a header; look for a curly quote or an accent")
    return value.strip()


def split_rule(rule: str) -> tuple[str, str | None]:
    """Split a rule into the tool, which may be a glob, and the pattern for its command or path."""
    if not (found := re.fullmatch(r"\s*([\w*.-]+)\s*(?:\(\s*(\S.*?)\s*\))?\s*", rule)):
        raise ValueError(
            f"{rule[:100]!r} is not a rule. Write one as shell(pytest *), edit_file(docs/*) or a tool's name"
        )
    return found[1], None if found[2] == "*" else found[2]


def _split_rules(value: object) -> object:
    """Split a list of rules at its commas, except those inside a rule's brackets."""
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [each for each in map(str.strip, re.split(r",(?![^()]*\))", value)) if each]
    return _parse_json(value)


def _rule(value: str) -> str:
    split_rule(value)
    return value


def webhook_key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret.removeprefix("whsec_").rstrip("=") + "==")
    except (binascii.Error, ValueError):
        key = b""
    if not (key and re.fullmatch("(whsec_)?[A-Za-z0-9+/]+=*", secret)):
        raise ValueError("must be whsec_ and then base64. To make one: echo whsec_$(openssl rand -base64 32)")
    return key


def webhook_signature(secret: str, id: str, timestamp: str, body: bytes) -> str:
    """Sign as Standard Webhooks does."""
    signature = hmac.digest(webhook_key(secret), f"{id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(signature).decode()}"


def _host(text: str) -> str:
    found = re.fullmatch(
        r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[\da-f:.]+\])(?::(\d{1,5}))?", text := text.lower(), re.ASCII
    )
    if not (found and 0 < int(found[1] or 1) < 65536):
        raise ValueError(f"{text[:100]!r} is not a host. Write `name`, `*.name`, `name:port`, `pypi` or `npm`")
    return text


def _located(path: Path, given: ValidationInfo) -> Path:
    """The context has, by setting, the folder of the file that gave it."""
    return Path((given.context or {}).get(given.field_name) or "", path.expanduser()).resolve()


Names = Annotated[list[str], BeforeValidator(split_names)]
Host = Annotated[str, AfterValidator(_host)]
Hosts = Annotated[list[Host], BeforeValidator(split_names)]
Location = Annotated[Path, AfterValidator(_located)]
Url = Annotated[str, AfterValidator(check_url)]
Header = Annotated[str, AfterValidator(_header)]
Locations = Annotated[list[Location], BeforeValidator(split_names)]
Headers = Annotated[list[Header], BeforeValidator(split_names)]
Rules = Annotated[list[Annotated[str, AfterValidator(_rule)]], BeforeValidator(_split_rules)]
Api = Literal["chat_completions", "responses", "messages"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FromJson = BeforeValidator(_parse_json)


def is_secret(name: str) -> bool:
    """Tell whether a setting of a connection, such as a header, is its credential. A doubt counts as one."""
    return bool(re.search("auth|cookie|key|password|secret|token", name, re.IGNORECASE)) and "PATH" not in name
