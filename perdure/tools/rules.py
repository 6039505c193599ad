"""`allow` and `deny`: rules such as `shell(pytest *)` and `edit_file(docs/*)`, and those that a person has saved."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from perdure.errors import SettingsError
from perdure.settings import Settings, read_text, split_rule
from perdure.tools import bounds
from perdure.tools.parsing import UNKNOWN, parse

READERS = ("read_file", "list_files", "search_files")
WRITERS = ("write_file", "edit_file")

_NEVER_ANY = re.compile(
    r"(ba|da|z|k)?sh|python[\d.]*|node|perl|ruby|php|awk|sed|eval|source|\.|env|exec|command|sudo|doas|xargs|find|time"
    r"|timeout|nohup|nice|watch|trap|ssh|npx|uvx|rm|mv|cp|dd|tee|chmod|chown|kill|pkill|curl|wget|.*=.*"
)
"""Programs for which "with any arguments" is no limit at all."""
_WITH_VERBS = {"git", "npm", "pnpm", "yarn", "cargo", "go", "make", "uv", "pip", "poetry", "docker", "kubectl", "gh"}


class Ruling(NamedTuple):
    allowed: bool = False
    denied_by: str | None = None
    in_doubt: bool = False
    """Whether a part that cannot be understood may be a denied one."""


def judge(
    tool: str, arguments: Mapping[str, object], workspace: Path, allow: Sequence[str], deny: Sequence[str]
) -> Ruling:
    allowing, denying = _patterns(allow, tool), _patterns(deny, tool, with_kin=True)
    if whole := denying.get(None):
        return Ruling(denied_by=whole)
    if tool == "shell" and (allowing or denying):
        return _judge_command(str(arguments.get("command", "")), allowing, denying)
    if tool in (*READERS, *WRITERS):
        path = bounds.real(workspace / os.path.expanduser(str(arguments.get("path") or ".").replace("\0", "")))  # noqa: PTH111
        allowed = any(_path_fits(path, workspace, pattern) for pattern in allowing)
        return Ruling(allowed, denial(tool, path, workspace, deny))
    return Ruling(allowed=None in allowing)


def denial(tool: str, path: Path, workspace: Path, deny: Sequence[str]) -> str | None:
    """The rule that keeps a file tool from this real path."""
    patterns = _patterns(deny, tool, with_kin=True).items()
    return next((rule for pattern, rule in patterns if pattern and _path_fits(path, workspace, pattern)), None)


def suggest(tool: str, arguments: Mapping[str, object]) -> list[str]:
    """Rules that would allow commands like this one. None, if no rule could."""
    parsed = parse(str(arguments.get("command", "")))
    if tool != "shell" or arguments.get("unsandboxed") or not parsed.plain:
        return []
    patterns = [_like(words) for words in parsed.parts]
    return [f"shell({each})" for each in dict.fromkeys(patterns)] if all(patterns) else []


def saved(settings: Settings) -> list[str]:
    path = _saved_file(settings)
    lines = [line.strip() for line in read_text(path).splitlines()] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            split_rule(line or "blank")
        except ValueError as error:
            raise SettingsError(f"{path}, line {number}: {error}.") from None
    return [line for line in lines if line]


def save(settings: Settings, rules: Iterable[str]) -> Path:
    path = _saved_file(settings)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(f"\n{rule}" for rule in rules).removeprefix("\n" * (not file.tell())))
    return path


def _saved_file(settings: Settings) -> Path:
    return settings.home / "allowed"


def _patterns(rules: Iterable[str], tool: str, *, with_kin: bool = False) -> dict[str | None, str]:
    """The tool's rules by their patterns. To deny one way of writing a path is to deny both."""
    kin = WRITERS if with_kin and tool in WRITERS else ()
    split = ((*split_rule(rule), rule) for rule in rules)
    return {pattern: rule for name, pattern, rule in split if fnmatchcase(tool, name) or (pattern and name in kin)}


def _judge_command(command: str, allowing: dict[str | None, str], denying: dict[str | None, str]) -> Ruling:
    parsed = parse(command)
    for pattern, rule in denying.items():
        if any(_fits(words, pattern) for words in (*parsed.parts, *parsed.programs)):
            return Ruling(denied_by=rule)
    names = [pattern.split()[0] for pattern in denying if pattern]
    unclear = (words[0] for words in parsed.programs if UNKNOWN in words)
    if any(program == UNKNOWN or _fits([program], name) for program in unclear for name in names):
        return Ruling(in_doubt=True)
    each_allowed = all(any(_fits(words, pattern) for pattern in allowing) for words in parsed.parts)
    return Ruling(allowed=None in allowing or (parsed.plain and bool(parsed.parts) and each_allowed))


def _fits(words: list[str], pattern: str | None) -> bool:
    """`pytest *` is also `pytest` alone. Quotes in a pattern group nothing, and only `*` is special."""
    plain = " ".join(re.sub("[\"']", "", pattern or "*").split())
    glob, text = re.sub(r"([?[])", r"[\1]", plain), re.sub("[\"']", "", " ".join(words))
    if " " in "".join(words[:1]):  # the program "pytest /../x" is not pytest
        return glob == "*"
    return fnmatchcase(text, glob) or fnmatchcase(text, glob.removesuffix(" *"))


def _path_fits(path: Path, workspace: Path, pattern: str | None) -> bool:
    """A `*` crosses folders, and a folder stands for all that is in it."""
    wanted = os.path.expanduser(pattern or "*").removeprefix("./").rstrip("/")  # noqa: PTH111
    if pattern and not wanted.startswith("/") and not path.is_relative_to(workspace):
        return False
    name = str(path.relative_to(workspace) if pattern and not wanted.startswith("/") else path)
    globs = {wanted, wanted.replace("**/", "")}
    return any(fnmatchcase(name, glob + ending) for glob in globs for ending in ("", "/*"))


def _like(words: list[str]) -> str | None:
    name = words[0].rpartition("/")[2]
    is_module = name.startswith("python") and words[1:2] == ["-m"]
    kept = 3 if is_module or (name in _WITH_VERBS and words[1:2] == ["run"]) else 2 if name in _WITH_VERBS else 1
    is_open = len(words) >= kept and not words[kept - 1].startswith("-")
    is_open = is_open and not _NEVER_ANY.fullmatch(name if kept == 1 else words[kept - 1])
    text = " ".join(words[:kept] if is_open else words)
    return f"{text} *" if is_open and "*" not in text else text if "*" not in text and text.isprintable() else None
