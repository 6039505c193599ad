"""Where settings come from: `perdure.toml`, `.env`, the environment and a vendor's own variables."""

import difflib
import io
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dotenv.parser import parse_stream

from perdure.errors import SettingsError

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com/v1"
_TEMPORAL_SIBLINGS = [
    *("namespace", "api_key", "profile", "config_file", "tls", "tls_server_name", "tls_disable_host_verification"),
    *(f"tls_{part}_{form}" for part in ("client_cert", "client_key", "server_ca_cert") for form in ("path", "data")),
]


def read_text(path: Path) -> str:
    """The text of a file that a person wrote."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SettingsError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


class Entry(NamedTuple):
    name: str
    value: Any
    origin: str


def vendor_url(model: str) -> str:
    return ANTHROPIC_URL if model.startswith("claude") else OPENAI_URL


def vendor_defaults(model: str, url: object, variables: Mapping[str, Entry]) -> dict[str, Entry]:
    """The defaults that a vendor's own variables give a model. Its key goes to no URL but its own."""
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
    return {"base_url": Entry("base_url", url, "base_url"), **found}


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
    for binding in parse_stream(io.StringIO(read_text(path) if path.is_file() else "")):
        # The parser counts from the blank lines before a binding.
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if binding.error or (binding.key and binding.value is None):
            raise SettingsError(f"{path}, line {line}: write each setting as NAME=value, and close its quotes.")
        if binding.key and binding.value and binding.value.strip():
            yield Entry(binding.key.upper(), binding.value.strip(), f"{path}, line {line}")


def among(variables: list[Entry], names: list[str], *, strict: bool) -> Iterator[Entry]:
    """Only a file is strict: orchestrators put variables such as PERDURE_PORT into the environment."""
    for variable in variables:
        entry = variable._replace(name=variable.name.lower().removeprefix("perdure_"))
        if variable.name.startswith("TEMPORAL_") and entry.name != "temporal_env":
            yield entry
        elif variable.name.startswith("PERDURE_") and (strict or entry.name in names):
            yield _known(entry, names)


def _known(entry: Entry, settings: list[str]) -> Entry:
    names = [*settings, *(f"temporal_{name}" for name in _TEMPORAL_SIBLINGS)]
    if entry.name not in names:
        nearest = difflib.get_close_matches(entry.name.lower().removeprefix("perdure_"), names, n=1, cutoff=0)[0]
        raise SettingsError(f"{entry.origin}: there is no setting {entry.name!r}. Did you mean {nearest!r}?")
    return entry
