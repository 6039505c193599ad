"""The kinds of value that settings have, as people type them."""

import base64
import binascii
import json
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)


def _split(value: object) -> object:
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
    """The tool, which may be a glob, and the pattern for its command or path."""
    if not (found := re.fullmatch(r"\s*([\w*.-]+)\s*(?:\(\s*(\S.*?)\s*\))?\s*", rule)):
        raise ValueError(
            f"{rule[:100]!r} is not a rule. Write one as shell(pytest *), edit_file(docs/*) or a tool's name"
        )
    if found[2] and found[1] not in ("shell", "read_file", "list_files", "search_files", "write_file", "edit_file"):
        raise ValueError(f"in {rule[:100]!r}, only shell and the file tools take a pattern. Check the tool's name")
    return found[1], None if found[2] == "*" else found[2]


def _split_rules(value: object) -> object:
    """A comma inside a rule's brackets is part of it."""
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


Names = Annotated[list[str], BeforeValidator(_split)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Url = Annotated[str, AfterValidator(check_url)]
Header = Annotated[str, AfterValidator(_header)]
Locations = Annotated[list[Location], BeforeValidator(_split)]
Headers = Annotated[list[Header], BeforeValidator(_split)]
Rules = Annotated[list[Annotated[str, AfterValidator(_rule)]], BeforeValidator(_split_rules)]
Seconds = Annotated[float, Field(ge=0, le=10**9)]
Count = Annotated[int, Field(ge=0, le=10**12)]
Dollars = Annotated[float, Field(ge=0, le=10**9)]
Api = Literal["chat_completions", "responses", "messages"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FromJson = BeforeValidator(_parse_json)


def is_secret(name: str) -> bool:
    """Whether a header or variable of this name holds a credential."""
    return bool(re.search("auth|cookie|key|password|secret|token", name, re.IGNORECASE)) and "PATH" not in name
