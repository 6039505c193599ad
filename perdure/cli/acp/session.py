"""One conversation in an editor: its turns' events as updates, and its waits as requests for permission or text."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import acp
from acp import schema

import perdure
from perdure.attachments import Attachment
from perdure.cli import options, rendering, screen
from perdure.cli.run import Follower, first_of, is_for_the_user
from perdure.errors import Conflict, NotFound, Unavailable
from perdure.tools.base import traits_of
from perdure.types.events import GOES_ON, NEEDS_SOMEONE, Event
from perdure.types.turns import Approval, Turn

_LOOK_FOR_A_WORKER_EVERY = 5
_SHOWN_OUTPUT = 4000
_KINDS: dict[str, Any] = {
    "read_file": "read",
    "list_files": "search",
    "search_files": "search",
    "web_fetch": "fetch",
    "write_file": "edit",
    "edit_file": "edit",
    "shell": "execute",
}
_STOP_REASONS: dict[str | None, Literal["end_turn", "max_turn_requests", "refusal", "cancelled"]] = {
    "completed": "end_turn",
    "stopped": "cancelled",
    "limit": "max_turn_requests",
    "refused": "refusal",
    None: "end_turn",
}
_Update = schema.UserMessageChunk | schema.AgentMessageChunk | schema.AgentThoughtChunk | schema.ToolCallProgress


@dataclass
class _Call:
    tool: str
    is_delegated: bool = False
    """If so, the editor sees only its approval."""
    output: str = ""
    diff: schema.FileEditToolCallContent | None = None
    writes: schema.FileEditToolCallContent | None = None
    """All that a `write_file` writes, as if the file were new."""


class Session:
    def __init__(self, editor: acp.Client, client: perdure.Client, id: str, fields: dict[str, Any]) -> None:
        self._editor, self._client, self._id, self._fields = editor, client, id, fields
        self._live: dict[str, int] = {}
        """The turns whose end the editor has yet to see, oldest first, each with the last event that it has seen."""
        self._calls: dict[str, _Call] = {}
        self._last: Turn | None = None
        self._told: object = None
        self._cancels = 0
        self._following = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """Show the conversation so far. An unfinished turn is then followed, and any open approval is asked again."""
        turns = options.every(partial(self._client.turns, conversation_id=self._id))
        for turn in reversed([turn async for turn in turns if not turn.ephemeral]):
            if turn.has_message:
                request = await self._client.request_of(turn.id)
                await self._send(schema.UserMessageChunk(content=_text(request.message), message_id=turn.id))
            self._live[turn.id] = 0
            await self._catch_up(turn, is_replay=True)
            if turn.end_reason:
                await self._finish(turn)
        self._watcher = asyncio.create_task(self._watch(None))

    async def prompt(self, text: str, files: list[Attachment]) -> schema.PromptResponse:
        """Hand the message over, and stay until the turn ends or needs another."""
        cancels, model = self._cancels, self._fields["model"]
        await self._client.ensure_worker(model=model)  # first, so that one which cannot start leaves no work behind
        self.close()
        turn = None
        try:
            self._live.setdefault((await self._deliver(text.strip(), files)).id, 0)
            if self._cancels == cancels:
                turn = await self._follow()
            if turn is None or self._cancels > cancels:  # the turn may have begun since, or have yet to show its end
                await self.cancel()
                turn = await self._follow()
        finally:
            self.close()
            self._watcher = asyncio.create_task(self._watch(turn))
        if turn.end_reason not in _STOP_REASONS:
            raise Conflict(f"The turn ended ({turn.end_reason}). {turn.error or ''}")
        is_cancelled = self._cancels > cancels or (turn.status == "waiting" and turn.approvals)
        return schema.PromptResponse(stop_reason="cancelled" if is_cancelled else _STOP_REASONS[turn.end_reason])

    async def cancel(self) -> None:
        self._cancels += 1
        for turn_id in reversed([*self._live]):
            await self._client.stop(turn_id)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _deliver(self, text: str, files: list[Attachment]) -> Turn:
        """Make the message the answer to an open question, or steer the turn under way with it, or start one."""
        client = self._client
        turns = [await client.turn(each) for each in [*self._live]]
        turn = next((each for each in turns if not each.end_reason), None)
        if turn and turn.status == "paused":
            await client.retry(turn.id)
        if turn is None or files:
            return await client.start(text, attachments=files, conversation_id=self._id, source="acp", **self._fields)
        if (asked := [each for each in turn.questions if each.from_user]) and not turn.approvals:
            return await client.answer(turn.id, asked[0].key, text)
        return await client.send(turn.id, text)

    async def _watch(self, idle: Turn | None) -> None:
        """Between prompts, show what the turns go on to do, as when somebody answers one from elsewhere."""
        with suppress(ConnectionError):  # the editor has gone
            while self._live:
                if idle:
                    await Follower(self._client, idle.id).moved_on(idle)
                idle = await self._follow()

    async def _follow(self) -> Turn:
        async with self._following:
            return await first_of(self._until_idle(), self._keep_a_worker())

    async def _keep_a_worker(self) -> Turn:
        while True:
            with suppress(Unavailable):
                await self._client.ensure_worker(model=self._fields["model"])
            await asyncio.sleep(_LOOK_FOR_A_WORKER_EVERY)

    async def _until_idle(self) -> Turn:
        """Show events until each turn has ended, or one needs a message. A turn's own state says what it waits for."""
        while self._live:
            turn = self._last = await self._client.turn(next(iter(self._live)))
            await self._catch_up(turn)
            if turn.end_reason:
                await self._finish(turn)
            elif turn.status == "waiting" and turn.approvals:
                if await first_of(self._ask(turn, turn.approvals[0]), self._until_it_moves(turn)) == "dismissed":
                    return turn
            elif is_for_the_user(turn):
                asked = next(each for each in turn.questions if each.from_user)
                await self._say_once(asked.key, asked.prompt)
                return turn
            elif turn.status == "paused" and not turn.next_retry_at:
                why = f"The turn is paused ({turn.pause_reason}). {turn.error or ''} Send a message to go on."
                await self._say_once((turn.id, turn.last_event_id), why)
                return turn
            else:
                await self._until_it_moves(turn)
        assert self._last
        return self._last

    async def _until_it_moves(self, turn: Turn) -> None:
        async with aclosing(self._client.events(turn.id, after=self._live[turn.id])) as events:
            async for event in events:
                await self._show(turn, event)
                if event.kind in (*NEEDS_SOMEONE, *GOES_ON):
                    return

    async def _catch_up(self, turn: Turn, *, is_replay: bool = False) -> None:
        async with aclosing(self._client.events(turn.id, after=self._live[turn.id])) as events:
            while self._live[turn.id] < turn.last_event_id and (event := await anext(events, None)):
                if is_replay and event.kind == "steered" and event.value:
                    await self._send(schema.UserMessageChunk(content=_text(str(event.value["text"]))))
                await self._show(turn, event)

    async def _finish(self, turn: Turn) -> None:
        del self._live[turn.id]
        self._last = turn
        if turn.followed_by:
            self._live.setdefault(turn.followed_by, 0)
        for line in [*filter(None, [turn.error]), *rendering.outcome_lines(turn)]:
            await self._send(_note(line))

    async def _ask(self, turn: Turn, approval: Approval) -> Literal["dismissed"] | None:
        """Ask for permission. A request that the editor drops leaves the approval open."""
        call = self._calls.setdefault(approval.id, _Call(approval.tool, is_delegated=True))
        shown = self._describe(turn, call, approval.arguments)
        if call.is_delegated:
            shown["title"] = f"Approval for a delegated task: {shown['title']}"
            await self._send(schema.ToolCallStart(tool_call_id=approval.id, status="pending", **shown))
        if (path := shown.get("locations")) and traits_of(call.tool).new and not call.diff:
            with suppress(Conflict, NotFound):
                found = await self._client.overwrite(turn.id, approval.id)
                old, new = ("".join(each[1:] for each in found.lines if each[0] != other) for other in "+-")
                old_text = None if found.is_new else old
                call.diff = schema.FileEditToolCallContent(path=path[0].path, old_text=old_text, new_text=new)
        # The person answers for all of the call, and an editor need not show `raw_input`.
        traits = traits_of(call.tool)
        seen = (traits.path, traits.old, traits.new) if call.diff else ()
        rest = [f"{name}: {_plain(value)}" for name, value in approval.arguments.items() if name not in seen]
        shown["content"] = _content(call.diff, "\n".join([*rest, *filter(None, [approval.why])]))
        choices = [schema.PermissionOption(option_id="yes", name="Allow", kind="allow_once")]
        if approval.always_covers and not approval.operator:
            always = f"Allow {approval.always_covers} in this turn"
            choices.append(schema.PermissionOption(option_id="always", name=always, kind="allow_always"))
        choices.append(schema.PermissionOption(option_id="no", name="Deny", kind="reject_once"))
        about = schema.ToolCallUpdate(tool_call_id=approval.id, **shown)
        chosen = (await self._editor.request_permission(self._id, about, choices)).outcome
        if not isinstance(chosen, schema.AllowedOutcome):
            return "dismissed"
        with suppress(Conflict):  # it was answered or stopped elsewhere, a moment sooner
            if chosen.option_id in ("yes", "always"):
                await self._client.approve(turn.id, approval.id, always=chosen.option_id == "always")
            else:
                await self._client.deny(turn.id, approval.id)
        return None

    async def _show(self, turn: Turn, event: Event) -> None:
        self._live[turn.id] = event.id
        for update in self._updates(turn, event):
            await self._send(update)

    def _updates(self, turn: Turn, event: Event) -> Iterator[_Update | schema.ToolCallStart]:
        value = event.value or {}
        key = event.tool_call_id or str(value.get("toolCallId"))
        match event.kind:
            case "TEXT_MESSAGE_CONTENT":
                yield schema.AgentMessageChunk(content=_text(event.delta or ""), message_id=event.message_id)
            case "REASONING_MESSAGE_CONTENT":
                yield schema.AgentThoughtChunk(content=_text(event.delta or ""), message_id=event.message_id)
            case "TOOL_CALL_START":
                self._calls[key] = _Call(event.tool_call_name or "")
            case "TOOL_CALL_ARGS":
                shown = self._describe(turn, self._calls[key], _arguments(event.delta or ""))
                yield schema.ToolCallStart(tool_call_id=key, status="pending", **shown)
            case "tool_started":
                edited = self._describe(turn, self._calls[key], value["arguments"]) if "arguments" in value else {}
                yield schema.ToolCallProgress(tool_call_id=key, status="in_progress", **edited)
            case "tool_progress" if call := self._calls.get(key):
                call.output = f"{call.output}{value['text']}"[-_SHOWN_OUTPUT:]
                yield schema.ToolCallProgress(tool_call_id=key, content=_content(None, call.output))
            case "TOOL_CALL_RESULT":
                is_ok, call = (event.metadata or {}).get("outcome") == "ok", self._calls.pop(key)
                result = event.content or ""
                content = _content(_change(call, result) if is_ok else None, result)
                yield schema.ToolCallProgress(
                    tool_call_id=key, status="completed" if is_ok else "failed", content=content
                )
            case "approval_answered" if value["turnId"] != turn.id and (key := str(value["id"])) in self._calls:
                del self._calls[key]
                yield schema.ToolCallProgress(tool_call_id=key, status="completed" if value["approved"] else "failed")
            case "message_discarded":
                yield _note("That reply broke off, and does not count.")
            case "retrying":
                yield _note(f"Trying again. {value['reason']}")
            case "paused" if value["retryAfter"]:
                yield _note(f"The turn is paused, and will try again by itself. {value['error'] or ''}")
            case "checked" if not value["passed"]:
                yield _note("The check failed, so the work goes on.")

    def _describe(self, turn: Turn, call: _Call, arguments: Any) -> dict[str, Any]:
        """Give what an editor shows of a call, and note its diff if its arguments make one."""
        traits, title = traits_of(call.tool), rendering.call_line(call.tool, json.dumps(arguments)).plain
        shown = {"title": title, "kind": _KINDS.get(call.tool, "other"), "raw_input": arguments}
        path, old, new = (arguments.get(name) for name in (traits.path, traits.old, traits.new))
        if isinstance(path, str):
            path = str(self._client.settings.workspace / (turn.workspace or "") / path)
            shown["locations"] = [schema.ToolCallLocation(path=path)]
            shown["title"] = f"{call.tool} {arguments[traits.path]}"
            if isinstance(old, str) and isinstance(new, str):
                call.diff = schema.FileEditToolCallContent(path=path, old_text=old, new_text=new)
                shown["content"] = [call.diff]
            elif isinstance(new, str):
                call.diff, call.writes = None, schema.FileEditToolCallContent(path=path, new_text=new)
        return shown

    async def _say_once(self, key: object, text: str) -> None:
        if self._told != key:
            self._told = key
            await self._send(_note(text))

    async def _send(self, update: _Update | schema.ToolCallStart) -> None:
        await self._editor.session_update(self._id, update)


def _change(call: _Call, result: str) -> schema.FileEditToolCallContent | None:
    """Give a finished call's diff. If no approval showed what it overwrote, its result has the first such lines."""
    lines = result.split("\n")[1:]
    if call.diff or not (call.writes and lines):
        return call.diff or call.writes
    old, new = ("".join(f"{each[2:]}\n" for each in lines if each.startswith(sign)) for sign in ("- ", "+ "))
    return schema.FileEditToolCallContent(path=call.writes.path, old_text=old, new_text=new) if old or new else None


def _arguments(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(text), dict):
            return given
    return {}


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


def _note(text: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(content=_text(f"\n\n{text}\n\n"))


def _content(diff: schema.FileEditToolCallContent | None, text: str) -> list[Any]:
    """An editor reads text as Markdown, so a tool's goes in a fence that it cannot close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    fenced = schema.ContentToolCallContent(content=_text(f"{fence}\n{screen.visible(text)}\n{fence}"))
    return [*([diff] if diff else []), *([fenced] if text else [])]
