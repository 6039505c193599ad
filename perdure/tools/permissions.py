"""Whether a call runs, asks or is refused: by the turn's mode, its tool, and rules such as `shell(pytest *)`.

Rules go by a tool's name, so they also hold for a user's tool that replaces a built-in one. The sandbox does not.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from perdure.errors import SettingsError
from perdure.settings import Settings, read_text, split_rule
from perdure.tools import paths
from perdure.tools.base import BUILT_IN, Approval, Tool, Traits, calls_folder, traits_of
from perdure.tools.shell.parsing import UNKNOWN, parse
from perdure.types.payloads import Plan
from perdure.types.steps import Concern

_NEVER_ANY = re.compile(
    r"(ba|da|z|k)?sh|python[\d.]*|node|perl|ruby|php|awk|sed|eval|source|\.|env|exec|command|sudo|doas|xargs|find|time"
    r"|timeout|nohup|nice|watch|trap|ssh|npx|uvx|rm|mv|cp|dd|tee|chmod|chown|kill|pkill|curl|wget|.*=.*"
)
"""Programs for which "with any arguments" is no limit at all."""
_WITH_VERBS = {"git", "npm", "pnpm", "yarn", "cargo", "go", "make", "uv", "pip", "poetry", "docker", "kubectl", "gh"}
_LONGEST_LIKE = 1000
_NO_PATH = re.compile(r"^$|(^|/)\.\.?(/|$)|//|\\|^\$|\{.*,.*\}")
"""What no resolved path has."""


class Ruling(NamedTuple):
    """What the `allow` and `deny` rules say of one call."""

    allowed: bool = False
    denied_by: str | None = None
    in_doubt: bool = False
    """Whether a part that cannot be understood may be a denied one."""


def ruling(tool: Tool, arguments: str, plan: Plan, settings: Settings, workspace: Path) -> Ruling:
    """Apply a turn's rules to the arguments as the tool will get them. A saved rule counts from the next step."""
    uses_saved = plan.approval in ("ask", "sandbox") and not plan.tenant
    allow = [*plan.allow, *saved(settings)] if uses_saved else plan.allow
    given = json.loads(arguments or "{}")
    if (name := traits_of(tool.name).path) and paths.original(settings, workspace) != workspace:
        with suppress(OSError, ValueError):  # the tool refuses it
            given[name] = paths.View(settings, workspace).resolve(os.path.expanduser(str(given.get(name) or ".")))  # noqa: PTH111
    return judge(tool.name, given, workspace, allow, settings.deny)


def concern(ruled: Ruling, tool: Tool, arguments: str, plan: Plan) -> Concern | None:
    """Say why a call needs a person whatever the mode: it would reach beyond the sandbox, or a rule may deny it."""
    given = json.loads(arguments) if plan.sandbox and tool.traits.command else {}
    if given.get("unsandboxed"):
        return "unsandboxed"
    if not set(given.get("hosts") or ()) <= set(plan.allowed_hosts):
        return "hosts"
    return "may_be_denied" if ruled.in_doubt else None


def saved_output(tool: Tool, arguments: str, settings: Settings) -> str | None:
    """Give the key of the call whose saved output this call of a file tool names, if it names one."""
    path = Path(str(json.loads(arguments or "{}").get(tool.traits.path))) if tool.traits.path else Path()
    return (
        path.parent.name if path.parent.parent in (calls_folder(settings), paths.real(calls_folder(settings))) else None
    )


def by_mode(tool: Tool, plan: Plan) -> Approval:
    """Give the approval that the turn's mode wants for a tool of which neither the settings nor its decorator speak."""
    is_confined = plan.approval == "sandbox" and tool.changes_workspace
    return "auto" if plan.approval in ("auto", "waived") or tool.read_only or is_confined else "ask"


def approval(
    tool: Tool, wanted: Approval, ruled: Ruling, concern: Concern | None, plan: Plan
) -> Literal["ask", "operator"] | None:
    """Say who must approve a call, if anyone.

    No rule lets a command out of the sandbox, and no mode waives an operator, or a doubt about a denial.
    Only the sandbox keeps a tenant's command from the others' files, so any other needs an operator.
    """
    is_waived = plan.approval == "waived"
    is_unconfined_shell = traits_of(tool.name).command and not (plan.sandbox and tool.changes_workspace)
    leaves_the_sandbox = concern in ("unsandboxed", "hosts") or not plan.sandbox
    may_reach_other_tenants = plan.tenant and tool.traits.command and leaves_the_sandbox
    if wanted == "operator" or may_reach_other_tenants or (plan.for_end_user and (concern or is_unconfined_shell)):
        return "operator"
    if ruled.in_doubt or (concern and not is_waived):
        return "ask"
    return None if wanted == "auto" or ruled.allowed or is_waived else "ask"


def has_free_shell(plan: Plan) -> bool:
    """Say whether a turn's commands run outside the sandbox with nobody asked."""
    return any(
        plan.approval in ("auto", "waived") or (not plan.sandbox and _patterns(plan.allow, name))
        for name in plan.tools
        if traits_of(name).command
    )


def judge(
    tool: str, arguments: Mapping[str, object], workspace: Path, allow: Sequence[str], deny: Sequence[str]
) -> Ruling:
    """Apply these rules to a call of the tool of this name."""
    traits, allowing, denying = traits_of(tool), _patterns(allow, tool), _patterns(deny, tool, denying=True)
    if whole := denying.get(None):
        return Ruling(denied_by=whole)
    if traits.command and (allowing or denying):
        return _judge_command(str(arguments.get(traits.command, "")), allowing, denying)
    if traits.path:
        given = str(arguments.get(traits.path) or ".").replace("\0", "")
        path = paths.real(workspace / os.path.expanduser(given))  # noqa: PTH111
        allowed = any(_path_fits(path, workspace, pattern) for pattern in allowing)
        return Ruling(allowed, denial(tool, path, workspace, deny))
    return Ruling(allowed=None in allowing)


def denial(tool: str, path: Path, workspace: Path, deny: Sequence[str]) -> str | None:
    """Find the rule that keeps a file tool from this real path."""
    patterns = _patterns(deny, tool, denying=True).items()
    return next((rule for pattern, rule in patterns if pattern and _path_fits(path, workspace, pattern)), None)


def like(tool: str, arguments: Mapping[str, object]) -> list[str] | None:
    """List the patterns of commands like this one, if a rule could allow it. Give None if the call is no command."""
    if not (name := traits_of(tool).command):
        return None
    parsed = parse(str(arguments.get(name, "")))
    asks_for_more = arguments.get("unsandboxed") or arguments.get("hosts")
    patterns = [_like(words) for words in parsed.parts] if parsed.plain and not asks_for_more else []
    return list(dict.fromkeys(patterns)) if all(patterns) and sum(map(len, patterns)) <= _LONGEST_LIKE else []


def suggest(tool: str, arguments: Mapping[str, object]) -> list[str]:
    """List the rules that would allow commands like this one."""
    return [f"{tool}({pattern})" for pattern in like(tool, arguments) or ()]


def check_rule(origin: str, rule: str) -> None:
    """Raise `SettingsError` for a rule of the settings that is malformed, or can match nothing."""
    traits, pattern = _split(origin, rule)
    if pattern and traits.command:
        parts = parse(pattern).parts
        if pattern.startswith("^") or len(parts) != 1 or not _command_fits(parts[0], pattern):
            fix = "Give one command's words, with * for any text, and no pipe, list, redirection or variable"
            raise SettingsError(f"{origin}: {rule[:100]!r} can match nothing. {fix}.")
    elif pattern and _NO_PATH.search(pattern.removeprefix("./")):
        fix = "Give a path inside the workspace or an absolute one, with * for any text, and no braces or variable"
        raise SettingsError(f"{origin}: {rule[:100]!r} can match nothing. {fix}.")


def _split(origin: str, rule: str) -> tuple[Traits, str | None]:
    """Give the traits of a well-formed rule's tool, and its pattern."""
    try:
        name, pattern = split_rule(rule)
    except ValueError as error:
        raise SettingsError(f"{origin}: {error}.") from None
    traits = traits_of(name)
    if "(" in rule and not (traits.path or traits.command):
        problem = f"in {rule[:100]!r}, only shell and the file tools take a pattern"
        raise SettingsError(f"{origin}: {problem}. Check the tool's name.")
    return traits, pattern


def saved(settings: Settings) -> list[str]:
    """Read the rules that a person has saved in this home."""
    path = _saved_file(settings)
    lines = [line.strip() for line in read_text(path).splitlines()] if path.exists() else []
    for number, line in enumerate(lines, 1):
        if line:
            _split(f"{path}, line {number}", line)
    return [line for line in lines if line]


def save(settings: Settings, rules: Iterable[str]) -> Path:
    """Add to the saved rules, and give their file."""
    path = _saved_file(settings)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(f"\n{rule}" for rule in rules).removeprefix("\n" * (not file.tell())))
    return path


def _saved_file(settings: Settings) -> Path:
    return settings.home / "allowed"


def _patterns(rules: Iterable[str], tool: str, *, denying: bool = False) -> dict[str | None, str]:
    """Give the tool's rules by their patterns. To deny one way of writing a path is to deny them all."""
    is_writer = denying and tool in BUILT_IN and BUILT_IN[tool].writes_path
    kin = {name for name, each in BUILT_IN.items() if each.writes_path} if is_writer else ()
    split = ((*split_rule(rule), rule) for rule in rules)
    return {pattern: rule for name, pattern, rule in split if fnmatchcase(tool, name) or (pattern and name in kin)}


def _judge_command(command: str, allowing: dict[str | None, str], denying: dict[str | None, str]) -> Ruling:
    parsed = parse(command)
    for pattern, rule in denying.items():
        if any(_command_fits(words, pattern) for words in (*parsed.parts, *parsed.programs)):
            return Ruling(denied_by=rule)
    names = [pattern.split()[0] for pattern in denying if pattern]
    unclear = (words[0] for words in parsed.programs if UNKNOWN in words)
    if any(program == UNKNOWN or _command_fits([program], name) for program in unclear for name in names):
        return Ruling(in_doubt=True)
    if any(_may_mean(words, pattern) for words in parsed.programs for pattern in denying if pattern):
        return Ruling(in_doubt=True)
    each_allowed = all(any(_command_fits(words, pattern) for pattern in allowing) for words in parsed.parts)
    return Ruling(allowed=None in allowing or (parsed.plain and bool(parsed.parts) and each_allowed))


def _command_fits(words: list[str], pattern: str | None) -> bool:
    """Match a command: `pytest *` is also `pytest` alone, quotes group nothing, and only `*` is special."""
    plain = " ".join(re.sub("[\"']", "", pattern or "*").split())
    glob, text = re.sub(r"([?[])", r"[\1]", plain), re.sub("[\"']", "", " ".join(words))
    if " " in "".join(words[:1]):  # the program "pytest /../x" is not pytest
        return glob == "*"
    spaced = re.sub(r" ?:\*$", " *", glob)  # `git push:*` is how other agents spell `git push *`
    return any(fnmatchcase(text, each) for each in (glob, spaced, spaced.removesuffix(" *")))


def _may_mean(words: list[str], pattern: str) -> bool:
    """Say whether a command may be the pattern's with other options, as `git -C . push` is `git push`."""
    program, *wanted = re.sub(r"""["']|:\*$""", "", pattern).split() or [""]
    if not _command_fits(words[:1], program.rpartition("/")[2]):
        return False
    options = [word for word in words[1:] if word.startswith("-")]
    if not all(_has_option(options, each) for each in wanted if each.startswith("-")):
        return False
    operands = [each for each in wanted if each != "*" and not each.startswith("-")]
    for before, word in pairwise(words):
        if operands and fnmatchcase(word, operands[0]):
            del operands[0]
        elif not (word.startswith("-") or (before.startswith("-") and "=" not in before)):  # an option, or its value
            break
    return not operands


def _has_option(options: list[str], wanted: str) -> bool:
    """Find an option however it is spelled: -rf may be -fr or -r -f, and --force may be -f."""
    long = [each.partition("=")[0] for each in options if each.startswith("--")]
    letters = "".join(each[1:] for each in options if not each.startswith("--"))
    if wanted.startswith("--"):
        return any(fnmatchcase(each, wanted.partition("=")[0]) for each in long) or wanted[2:3] in set(letters)
    return set(wanted[1:].rstrip("*").lower()) <= {*letters.lower(), *(each[2:3] for each in long)}


def _path_fits(path: Path, workspace: Path, pattern: str | None) -> bool:
    """Match a path: a `*` crosses folders, and a folder stands for all that is in it."""
    wanted = os.path.expanduser(pattern or "*").removeprefix("./").rstrip("/")  # noqa: PTH111
    if pattern and not wanted.startswith("/") and not path.is_relative_to(workspace):
        return False
    name = str(path.relative_to(workspace) if pattern and not wanted.startswith("/") else path)
    globs = {wanted, wanted.replace("**/", "")}
    return any(fnmatchcase(name, glob + ending) for glob in globs for ending in ("", "/*"))


def _like(words: list[str]) -> str:
    """Give the pattern for commands like this one, or nothing."""
    name = words[0].rpartition("/")[2]
    is_module = name.startswith("python") and words[1:2] == ["-m"]
    kept = 3 if is_module or (name in _WITH_VERBS and words[1:2] == ["run"]) else 2 if name in _WITH_VERBS else 1
    is_open = len(words) >= kept and not words[kept - 1].startswith("-")
    is_open = is_open and not _NEVER_ANY.fullmatch(name if kept == 1 else words[kept - 1])
    text = " ".join(words[:kept] if is_open else words)
    return f"{text} *" if is_open and "*" not in text else text if "*" not in text and text.isprintable() else ""
