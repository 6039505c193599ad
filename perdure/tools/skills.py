"""Agent Skills, and Claude Code's commands: finding them, listing them for the model, and loading one on use."""

import html
import io
import itertools
import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.settings import Settings, is_secret_file
from perdure.text import clean, decode, headline
from perdure.threads import in_thread
from perdure.tools import paths
from perdure.tools.base import PAGE, Tool, ToolContext, ToolError, Traits
from perdure.tools.files.workspace import Workspace
from perdure.tools.function import FunctionTool, built_in
from perdure.types.agents import SKILLS, USE_SKILL
from perdure.types.messages import Message

LONGEST = 100_000
"""Characters in a skill's instructions."""
MOST_SKILLS = 200
MOST_FILES_NAMED = 50

_FIELDS = {"name": 64, "description": 1024, "compatibility": 500, "license": 0, "allowed-tools": 0, "metadata": 0}
"""Those of the specification, and the length of any that it bounds."""
_FRONT = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.MULTILINE | re.DOTALL)
_LOADED = re.compile(r'^<skill name="([^"\n]*)">\n.*?\n</skill>$', re.MULTILINE | re.DOTALL)
_KEPT = "[perdure] You loaded this skill earlier, and it still holds.\n"


@dataclass(frozen=True)
class Skill:
    name: str
    path: Path
    """Of its file, for real."""
    shown: str
    """Its folder, as a turn's commands name it."""
    description: str = ""
    """Empty if it cannot be used."""
    body: str = ""
    is_for_the_model: bool = True
    faults: list[str] = field(default_factory=list)
    """How it departs from the specification. Skills written for other programs often do, and still work."""
    is_command: bool = False
    is_the_projects: bool = False


def find_skills(settings: Settings, workspace: Path, tenant: str | None = None) -> list[Skill]:
    """List a turn's skills. The project's come before the user's, and the first of a name counts."""
    places = _places(settings, workspace, tenant, paths.SKILL_FOLDERS)
    files = ((each, project) for folder, project in places for each in _skill_files(folder))
    return _distinct(_read(path, path.parent.name, project) for path, project in files)


def find_commands(settings: Settings, workspace: Path) -> list[Skill]:
    """List what `/name` can run: the skills, and the files of `.claude/commands`."""
    places = _places(settings, workspace, None, [".claude/commands"])
    files = ((each, project) for folder, project in places for each in sorted(folder.rglob("*.md")))
    commands = (_read(path, path.stem, project, is_command=True) for path, project in files)
    return [each for each in _distinct([*find_skills(settings, workspace), *commands]) if each.description]


def catalogue(skills: Iterable[Skill], tool: str) -> str:
    """List the skills for the model, by name and description alone."""
    offered = (each for each in skills if each.description and each.is_for_the_model)
    lines = [html.escape(f"- {each.name}: {headline(each.description, 1024)}", quote=False) for each in offered]
    advice = f"When a task fits one of these skills, first load its instructions with {tool}."
    return "\n".join([advice, SKILLS, *lines, SKILLS.replace("<", "</")]) if lines else ""


def invocation(skill: Skill, arguments: str) -> str:
    """Write the message for `/name arguments`."""
    try:
        words = shlex.split(arguments)
    except ValueError:  # as in "don't"
        words = arguments.split()
    first = 0 if re.search(r"\$0|\$ARGUMENTS\[", skill.body) else 1  # Claude Code has counted both ways

    def fill(found: re.Match[str]) -> str:
        if found[2] and not skill.is_command:  # in a skill, $1 is more likely part of a script
            return found[0]
        number = found[1] or found[2]
        return arguments if not number else dict(enumerate(words, first)).get(int(number), found[0])

    body = re.sub(r"\$ARGUMENTS(?:\[(\d)])?|\$(\d)(?![\d.,]\d|\d)", fill, skill.body)
    return f"/{skill.name} {arguments}".strip() + "\n\n" + (body if skill.is_command else _loaded(skill, body))


def to_keep(older: Sequence[Message], kept: Sequence[Message], room: int) -> list[Message]:
    """Give the skills that a summary of `older` would lose: as many as fit, from the one loaded last."""
    has, found = {name for name, _, _ in _loaded_in(kept)}, list[Message]()
    for name, text, message in reversed(list(_loaded_in(older))):
        if name not in has and len(text) <= room:
            has, room = has | {name}, room - len(text)
            found.insert(0, Message(role="user", content=_KEPT + text, hooked=message.hooked))
    return found


def tool_for(agent: str, sources: Sequence[str | Path]) -> Tool:
    """Make the tool through which an agent loads its skills. The catalogue is its description."""
    skills = []
    for source in (Path(each).expanduser().resolve() for each in sources):
        if not (files := _skill_files(source)):
            raise ValueError(f"The agent {agent}: there is no SKILL.md in {source}, or in a folder of it.")
        skills += [_read(path, path.parent.name, None) for path in files]
    if unfit := [each for each in skills if each and not each.description]:
        raise ValueError(f"The agent {agent}: {unfit[0].path}: {' '.join(unfit[0].faults)}")
    found, name = _distinct(skills), f"{agent[:50].strip('_')}_{USE_SKILL}".replace("__", "_")
    return _loader(name, lambda context: found, catalogue(found, "this tool"))


def _loader(tool: str, find: Callable[[ToolContext], list[Skill]], more: str = "") -> FunctionTool[..., Any]:
    async def load(name: str, file: str | None = None, offset: int = 0, *, context: ToolContext) -> str:
        # The conversation keeps the instructions that it first got, whatever becomes of their file.
        if not file and (pinned := await context.seen.get(f"skill:{name}")):
            return pinned
        skills = {each.name: each for each in await in_thread(lambda: find(context)) if each.description}
        if not (skill := skills.get(name)) or not (file or skill.is_for_the_model):
            offered = ", ".join(each.name for each in skills.values() if each.is_for_the_model)
            raise ToolError(f"There is no skill {name!r}. The skills are: {offered or 'none'}.")
        if file:
            return await in_thread(lambda: _page_of(skill, file, offset, context))
        await context.seen.put(f"skill:{name}", text := await in_thread(lambda: _loaded(skill, skill.body)))
        return text

    load.__doc__ = f"Load a skill's instructions or, with file, one of its text files from offset. {more}".strip()
    return FunctionTool(load, name=tool, read_only=True, approval="auto", timeout=60, longest=2 * LONGEST)


use_skill = built_in(Traits(main="name"))(
    _loader(USE_SKILL, lambda context: find_skills(context.settings, context.workspace, context.tenant))
)


def _places(
    settings: Settings, workspace: Path, tenant: str | None, names: Sequence[str]
) -> Iterator[tuple[Path, Workspace | None]]:
    """Yield the folders to look in, the nearest first. A project's comes with what bounds its links."""
    here = workspace / paths.subfolder(settings, workspace)
    found = [each / name for each in (here, *here.parents) if each.is_relative_to(workspace) for name in names]
    for folder in filter(os.path.isdir, found):
        with suppress(ToolError):  # a link that leads out of the project is not walked
            (project := Workspace(settings, workspace)).locate(str(folder))
            yield folder, project
    yield from ((folder, None) for folder in paths.users_skills(settings, workspace, names) if not tenant)


def _skill_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[Ss][Kk][Ii][Ll][Ll].md")) or sorted(folder.glob("*/[Ss][Kk][Ii][Ll][Ll].md"))


def _distinct(skills: Iterable[Skill | None]) -> list[Skill]:
    found: dict[str, Skill] = {}
    for skill in itertools.islice(filter(None, skills), MOST_SKILLS):
        found.setdefault(skill.name, skill)
    return list(found.values())


def _read(path: Path, name: str, project: Workspace | None, *, is_command: bool = False) -> Skill | None:
    """Read a skill. None if a project's link leads to what a tool may not read."""
    try:
        real = project.existing(str(path)) if project else paths.real(path)
        with real.open("rb") as file:
            text = io.StringIO(clean(decode(file.read(4 * LONGEST + 4))), newline=None).read()
    except (OSError, ToolError):
        return None
    shown, front = project.name(real.parent) if project else str(real.parent), _FRONT.match(text)
    body = text[front.end() if front else 0 :].strip()
    if len(body) > LONGEST:
        return Skill(name, real, shown, faults=[f"It has over {LONGEST:,} characters. Move some to files beside it."])
    given, faults = _front_matter(front[1]) if front else ({}, ["It must begin with YAML between two lines of ---."])
    said = {key: value.strip() for key, value in given.items() if isinstance(value, str)}
    faults = faults or list(_faults(given, said, name))
    called = name if is_command or not re.fullmatch(r"[\w-]+", said.get("name", "")) else said["name"]
    description = said.get("description") or (headline(body) if is_command else "")
    is_for_the_model = said.get("disable-model-invocation", "").lower() != "true"
    return Skill(called, real, shown, description, body, is_for_the_model, faults, is_command, bool(project))


def _front_matter(text: str) -> tuple[dict[str, Any], list[str]]:
    """Parse the YAML. Other programs take a value with a bare colon, so a faulty one is read line by line."""
    import yaml

    lines = re.findall(r"^([\w-]+):[^\S\n]+(.+)$", text, re.MULTILINE)
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(given := yaml.load(text, yaml.BaseLoader), dict) and dict(lines).keys() <= given.keys():
            return given, ["It has a field twice."] * (len(dict(lines)) < len(lines))
    fault = "Its YAML is not valid. Put quotes around a value that has a colon."
    return dict(lines), [fault]


def _faults(given: dict[str, Any], said: dict[str, str], folder: str) -> Iterator[str]:
    if unknown := sorted(given.keys() - _FIELDS.keys()):
        yield f"The specification has no field {', '.join(unknown)}."
    for key in given.keys() & _FIELDS.keys() - said.keys() - {"metadata"}:
        yield f"Its {key} must be text."
    for key, longest in _FIELDS.items():
        if longest and (key in given or key != "compatibility") and not 0 < len(said.get(key, "")) <= longest:
            yield f"Give it a {key} of 1 to {longest:,} characters."
    name = unicodedata.normalize("NFKC", said.get("name", ""))
    if name and not (re.fullmatch(r"[^\W_]+(-[^\W_]+)*", name) and name == name.lower()):
        yield "Its name must be words in lower case, with single hyphens between them."
    if name and name != unicodedata.normalize("NFKC", folder):
        yield "Its name must be that of its folder."


def _loaded(skill: Skill, body: str) -> str:
    folder = skill.path.parent
    beside = (each for each in folder.rglob("*") if each != skill.path and each.is_file())
    names = (str(each.relative_to(folder)) for each in beside if not is_secret_file(each.name))
    listed = sorted(itertools.islice((name for name in names if not re.search(r"(^|/)\.", name)), MOST_FILES_NAMED))
    files = f"\n\nIts paths start from {skill.shown}, where it has: {', '.join(listed)}" * bool(listed)
    return clean(f'<skill name="{skill.name}">\n{body.replace("</skill>", "</skill >")}{files}\n</skill>')


def _page_of(skill: Skill, file: str, offset: int, context: ToolContext) -> str:
    folder = skill.path.parent
    real = paths.real(folder / clean(file))
    if skill.is_the_projects and real.is_relative_to(folder):
        Workspace.of(context).locate(str(real))  # the rules hold, wherever a link has led
    if not (real.is_relative_to(folder) and real.is_file()) or is_secret_file(real.name):
        raise ToolError(f"The skill {skill.name} has no file {file}.")
    with real.open("rb") as opened:
        text, start = decode(opened.read(20_000_000)), max(offset, 0)
    if "\0" in text[:8192]:
        raise ToolError(f"{file} is a binary file.")
    return text[start : start + PAGE] + f"\n[Read on with offset={start + PAGE}.]" * (len(text) > start + PAGE)


def _loaded_in(messages: Sequence[Message]) -> Iterator[tuple[str, str, Message]]:
    """Yield the skills that the user or a loader gave. What any other tool returned must not pass for one."""
    calls: dict[str | None, str] = {}
    for message in messages:
        calls |= {call.id: call.function.name for call in message.tool_calls or ()}
        tool = calls.get(message.tool_call_id, "")
        is_users = message.role == "user" and message.content.startswith(("/", _KEPT))
        if (is_users or (tool.endswith(USE_SKILL) and "__" not in tool)) and (found := _LOADED.search(message.content)):
            yield found[1], found[0], message
