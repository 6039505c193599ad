"""`perdure doctor`. A `Client` opens all the parts or none, so this tries each part by itself."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.text import Text

from perdure import embedded, logs
from perdure.cli import screen, trust
from perdure.cli.options import Json
from perdure.cluster import Cluster
from perdure.errors import PerdureError, SettingsError
from perdure.provider import Ask, Models, ProviderError
from perdure.settings import EMBEDDED, Settings
from perdure.settings.loading import resolved
from perdure.store import Store, workers
from perdure.tools import Toolbox, specs_for
from perdure.tools.declared import Output
from perdure.tools.shell.sandbox import find_bubblewrap
from perdure.tools.skills import Skill, find_skills
from perdure.types.events import Event
from perdure.types.messages import Message, ToolSpec
from perdure.worker.runtime import open_models, require_model

_MARKS = {"ok": ("✓", "green"), "note": ("-", "yellow"), "problem": ("✗", "red")}
_INDENT = "\n" + " " * 12
_TOOLS_A_REQUEST = 128
_MODEL_FIXES = {
    "auth": "Set PERDURE_API_KEY to a valid key, or check PERDURE_API_KEY_COMMAND.",
    "quota": "Add credit, or wait for the quota.",
    "model": "Check PERDURE_MODEL, and that PERDURE_BASE_URL includes its /v1.",
    "transient": "",  # a failed connection has its own advice, and a busy provider needs none
}


@dataclass(frozen=True)
class Finding:
    """What the check of one part found."""

    verdict: Literal["ok", "note", "problem"]
    detail: str


async def doctor(
    *,
    ask: Annotated[bool, Parameter(help="Changes nothing: each model is always asked.")] = False,
    json: Json = False,
) -> int:
    """Check the settings, the store, Temporal, the workers and the model.

    It starts your MCP servers, and asks each model one short question with your tools. It downloads no model. It exits
    with 2 for wrong settings, and with 1 for any other problem.
    """
    findings: dict[str, Finding] = {}

    def report(part: str, finding: Finding) -> None:
        findings[part] = finding
        if not json:
            mark = Text(*_MARKS[finding.verdict])
            screen.out.print(mark, Text(f"{part:<9}", "bold"), screen.text(finding.detail), soft_wrap=True)

    try:
        trust.require(offer=True)
        settings = trust.settings()
    except SettingsError as error:
        report("settings", Finding("problem", str(error)))
    else:
        logs.configure(settings, logging.ERROR)
        tools: list[ToolSpec] = []
        report("settings", await _trying(_settings(settings, tools)))
        report("sources", _sources(settings))
        if skills := find_skills(settings, settings.workspace):
            report("skills", _skills(skills))
        report("store", await _trying(_store(settings)))
        with closing(embedded.Parts(settings)) as parts:
            report("Temporal", await _trying(_temporal(settings, parts)))
            if findings["store"].verdict == "ok":
                report("workers", await _trying(_workers(settings)))
            report("model", await _trying(_model(settings, parts, tools)))
    if json:
        screen.as_json({part.lower(): asdict(finding) for part, finding in findings.items()})
    if findings["settings"].verdict == "problem":
        return 2
    return int(any(finding.verdict == "problem" for finding in findings.values()))


async def _trying(check: Awaitable[Finding]) -> Finding:
    try:
        return await check
    except PerdureError as error:
        return Finding("problem", str(error).replace("`perdure doctor` checks it.", "Check PERDURE_DATABASE_URL."))


async def _settings(settings: Settings, tools: list[ToolSpec]) -> Finding:
    """Check the workspace and the sandbox, and load the tools, with those of MCP servers and agents, into `tools`."""
    if not settings.workspace.is_dir():
        raise SettingsError(f"The workspace {settings.workspace} is not a folder. Make it, or set PERDURE_WORKSPACE.")
    if settings.approval == "sandbox":
        await asyncio.to_thread(find_bubblewrap, settings.bwrap_binary)
    async with aclosing(Toolbox(settings)) as toolbox:
        await toolbox.start()
        catalogue = toolbox.catalogue(for_terminal=True)
    names = dict.fromkeys(name for agent in (None, *catalogue.agents) for name in catalogue.tools_for(agent))
    tools += [catalogue.tools[name] for name in names if name in catalogue.tools]
    found = f"workspace {settings.workspace}, {screen.count(len(tools), 'tool')}, approval {settings.approval}"
    schemas = [agent.output_schema for agent in catalogue.agents.values() if agent.output_schema]
    tools += [Output(each).spec.model_copy(update={"name": f"answer_{at}"}) for at, each in enumerate(schemas)]
    return Finding("ok", found)


def _sources(settings: Settings) -> Finding:
    """Say where each setting came from. No value is shown, since any may hold a secret."""
    given = resolved({}, is_terminal=True)
    lines = [f"{name}: {entry.origin}" for name, entry in sorted(given.items())]
    if settings.mcp_config and "mcp_config" not in given:
        lines.append(f"mcp_config: the project's {settings.mcp_config.name}")
    return Finding("ok", _INDENT.join([f"project {settings.folder}, home {settings.home}", *lines]))


def _skills(skills: list[Skill]) -> Finding:
    usable = ", ".join(each.name for each in skills if each.description) or "none can be used"
    faulty = (each for each in skills if each.faults)
    faults = [f"{each.path}{' is left out' * (not each.description)}: {' '.join(each.faults)}" for each in faulty]
    return Finding("note" if faults else "ok", _INDENT.join([usable, *faults]))


async def _store(settings: Settings) -> Finding:
    async with aclosing(Store(settings)) as store:
        await store.open()
        await store.check(whole=True)
        return Finding("ok", store.database.where)


async def _temporal(settings: Settings, parts: embedded.Parts) -> Finding:
    address = settings.temporal_address if settings.has_cluster else (await parts.temporal()).address
    cluster = await Cluster.connect(settings, address, None, lazy=True)
    await cluster.check()
    whose = "" if settings.has_cluster else f", embedded (pid {parts.running().get('temporal')})"
    found = f"{cluster.address}, namespace {cluster.client.namespace}{whose}"
    if settings.has_cluster or parts.is_private("temporal"):
        return Finding("ok", found)
    risk = "Without user namespaces, any account on this machine can use it. If there are others, set TEMPORAL_ADDRESS."
    return Finding("note", f"{found}. {risk}")


async def _workers(settings: Settings) -> Finding:
    async with aclosing(Store(settings)) as store:
        number = len(await store.read(workers.taking))
    if number:
        return Finding("ok", f"{number} on the task queue {settings.task_queue}")
    if not settings.has_cluster:
        return Finding("note", "none now; `run`, `chat` and `turns attach` host their own, and `serve` keeps one up")
    fix = "Start `perdure serve` or `perdure worker`, with the same store and task queue."
    return Finding("problem", f"None takes turns from the task queue {settings.task_queue}. {fix}")


async def _model(settings: Settings, parts: embedded.Parts, tools: Sequence[ToolSpec]) -> Finding:
    if settings.has_cluster and not settings.model_fields_set & {"model", "base_url", "api_key", "api_key_command"}:
        return Finding("note", "none is set here, so it is up to the workers; run `perdure doctor` beside one")
    await require_model(settings)
    if settings.model == EMBEDDED and not embedded.is_imported(settings):
        return Finding("note", f"the first turn downloads {settings.embedded_model}, unless PERDURE_MODEL is set")
    async with aclosing(await open_models(settings, parts)) as models:
        findings = [
            await _call(models, name, specs_for(name, tools))
            for name in dict.fromkeys([settings.model, *settings.models])
        ]
    verdict = max((each.verdict for each in findings), key=list(_MARKS).index)
    return Finding(verdict, "; ".join(each.detail for each in findings))


async def _call(models: Models, name: str, tools: Sequence[ToolSpec]) -> Finding:
    """Ask a model a short question with the real tools, since an endpoint may refuse one of them. No call is run."""
    question = Message(role="user", content="Reply with the one word: ok")
    notices: list[Event] = []
    try:
        for start in range(0, len(tools) or 1, _TOOLS_A_REQUEST):
            request = Ask(name, "Be brief.", [question], tools[start : start + _TOOLS_A_REQUEST], "doctor")
            await models.ask(request, lambda _: None, notices.append)
    except ProviderError as error:
        listed = []
        with suppress(ProviderError):
            listed = await models.offered(name) if error.kind != "transient" else []
        offer = f" The endpoint has: {', '.join(listed[:50])}." if listed and name not in listed else ""
        fix = _MODEL_FIXES.get(error.kind, "Check PERDURE_MODEL and PERDURE_API.")
        return Finding("problem", f"{name}: {str(error).removesuffix('.')}. {fix}{offer}".rstrip())
    model, left_out = await models.describe(name), [notice.value or {} for notice in notices]
    facts = [f"{name} answers in {models.api_of(name)}", f"window {model.window:,}"]
    facts += ["which is a guess (set PERDURE_CONTEXT_TOKENS)"] * model.window_is_guess
    facts += ["price unknown"] * (not model.priced)
    facts += [f"but only without the {each['part']} {each['name']} ({each['reason']})" for each in left_out]
    return Finding("problem" if any(each["part"] == "tool" for each in left_out) else "ok", ", ".join(facts))
