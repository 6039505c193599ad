"""Which variables and files are secrets. Redaction, the file tools, the sandbox, snapshots and origins go by this."""

import functools
import os
import re
from collections import deque
from typing import AnyStr

_SECRET_NAME = re.compile(
    r"(^|_)(key|pass|pat|auth|authorization|cookie|credentials?|dsn|jwt|webhook|secrets?|token|passwords?)(_|$)"
    r"|(secret|token|password|passwd|passphrase|(api|access|secret|private)_?keys?|._pwd)$"
)
_ABOUT_A_SECRET = re.compile(r"_(path|file|dir|sock|name|user|username|type|method|mode|host|domain|header|prefix)$")
_GIT_SETTING = re.compile(r"git_config_key_\d+")
_SECRET_VALUE = re.compile(r"PRIVATE KEY-----|^(sk-|gh[pousr]_|github_pat_|glpat-|xox[bap]-|AKIA)")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]+@")
_ORDINARY_TEXT = re.compile(r"[A-Za-z][a-z_.-]{0,14}|\d{1,10}|~?(/[a-z_.][\w.-]*){2,}")
_SECRET_FILE = re.compile(
    r"(?!.*\b(example|sample|template|dist)\b)"
    r"(\.env(\..*)?|.+\.env|\.netrc|\.pgpass|\.pypirc|\.git-credentials|id_(rsa|dsa|ecdsa|ed25519))",
    re.IGNORECASE,
)

fetched_keys: deque[str] = deque(maxlen=256)


def keep_secret(key: str) -> None:
    """Count a key that this process got from a command among the `credentials` of all its settings."""
    if key not in fetched_keys:
        fetched_keys.append(key)


@functools.lru_cache(maxsize=4096)
def is_secret_variable(name: str, value: str) -> bool:
    """Tell whether a variable, or a header, holds a secret, by the words of its name or the look of its value."""
    words = name.lower().replace("-", "_")
    by_name = _SECRET_NAME.search(words) and not (_ABOUT_A_SECRET.search(words) or _GIT_SETTING.fullmatch(words))
    return bool(by_name or _SECRET_VALUE.search(value) or _URL_WITH_PASSWORD.search(value))


@functools.lru_cache(maxsize=64)
def to_redact(variables: tuple[tuple[AnyStr, AnyStr], ...], named: tuple[str, ...]) -> tuple[str, ...]:
    """Return the values to redact among these variables, of which the user has `named` some as secrets.

    Each tool call asks. The environment may come as its raw bytes, since decoding it costs more than the call.
    """
    decoded = [(os.fsdecode(name), os.fsdecode(value)) for name, value in variables]
    found = [(name, value.strip()) for name, value in decoded if name in named or is_secret_variable(name, value)]
    return tuple(value for name, value in found if is_distinctive(value) or (name in named and value[3:]))


def is_distinctive(secret: str) -> bool:
    """Tell whether a secret can be redacted wherever it occurs.

    A password such as `postgres` cannot: it would be cut out of every file. A URL loses its password in any case.
    """
    return len(secret) >= 8 and not (_ORDINARY_TEXT.fullmatch(secret) or _URL_WITH_PASSWORD.search(secret))


def is_secret_file(name: str) -> bool:
    """Tell whether a file of this name holds secrets, wherever it is."""
    return bool(_SECRET_FILE.fullmatch(name))
