"""What an AG-UI run brings: the messages that are new in its thread, and its answers to interrupts.

The client sends its whole thread each time. An interrupt stands for an approval, a question or a pause.
"""

import asyncio
import re
from collections.abc import Sequence
from typing import NamedTuple

from ag_ui import core as ag
from ag_ui.core import Interrupt, ResumeEntry
from pydantic import Field, JsonValue, StrictBool, ValidationError

from perdure.attachments import Attachment, user_message
from perdure.client import Client
from perdure.errors import Forbidden, InvalidRequest, NotFound, explain
from perdure.server.requests import Strict
from perdure.text import clean, cut, digest
from perdure.tools.declared import Declared
from perdure.types.messages import Message
from perdure.types.requests import MAX_ANSWER, is_id
from perdure.types.turns import Approval, Question, Turn

TURN_PREFIX = "agui-"
"""Marks the turns that /ag-ui started. It acts on no others."""

_ID = re.compile(rf"({TURN_PREFIX}\w+):([0-9]{{1,18}}):([\w-]+)", re.ASCII)
_PAUSE = "pause"
_DECLINED = "The user chose not to answer."

MAX_NEW_MESSAGES = 32
_NO_PARAMETERS: JsonValue = {"type": "object", "properties": {}}


class Cursor(NamedTuple):
    """A place in a turn's events."""

    turn_id: str
    after: int = 0


class Decision(Strict):
    """The answer to one approval."""

    approved: StrictBool
    reason: str | None = Field(default=None, max_length=4096)
    """Why not, for the model."""


def open_interrupts(turn: Turn) -> list[Interrupt]:
    """What the turn needs from a person, as of its newest event."""
    place = f"{turn.id}:{turn.last_event_id}"
    if turn.status == "waiting":
        approvals = [_approval(f"{place}:{approval.id}", approval) for approval in turn.approvals]
        return [*approvals, *(_question(f"{place}:{each.tool_call_id}", each) for each in turn.questions)]
    if turn.status == "paused":
        message = f"Paused: {turn.error or turn.pause_reason}"
        return [
            Interrupt(id=f"{place}:{_PAUSE}", reason="paused", message=message, metadata={"reason": turn.pause_reason})
        ]
    return []


async def _resume(client: Client, thread_id: str, entries: Sequence[ResumeEntry]) -> Cursor:
    """Act on a run's `resume`, and give the place to go on from. An interrupt settled elsewhere is passed over."""
    cursor, by_subject = _parse(entries)
    turn = await client.turn(cursor.turn_id)
    if turn.conversation_id != thread_id or cursor.after > turn.last_event_id - bool(turn.end_reason):
        raise NotFound("resume: this thread has no such interrupt. Send the ids that its last run ended with.")
    answered = [(each, by_subject[each.id]) for each in turn.approvals if each.id in by_subject]
    for_operator = [entry for approval, entry in answered if approval.operator]
    asked = [(each, by_subject[each.tool_call_id]) for each in turn.questions if each.tool_call_id in by_subject]
    for_operator += [entry for question, entry in asked if not question.from_user]
    if any(entry.status == "resolved" and entry.payload for entry in for_operator):
        raise Forbidden("Only an operator can answer this. Resume with no payload once one has.")
    decisions = {approval.id: _decision(entry) for approval, entry in answered if not approval.operator}
    pause = [by_subject[_PAUSE]] if turn.status == "paused" and _PAUSE in by_subject else []

    if any(entry.status == "cancelled" for entry in (*for_operator, *pause)):
        await client.stop(turn.id)
    elif pause:
        await client.resume(turn.id)
    else:
        for id, decision in decisions.items():
            await (client.approve(turn.id, id) if decision.approved else client.deny(turn.id, id, decision.reason))
        for question, entry in asked:
            if question.from_user:
                await client.answer(turn.id, question.key, _DECLINED if entry.status == "cancelled" else entry.payload)
    return cursor


def _question(id: str, question: Question) -> Interrupt:
    return Interrupt(
        id=id,
        reason="input_required" if question.from_user else "waiting",
        message=question.prompt,
        tool_call_id=question.tool_call_id,
        expires_at=question.expires_at.isoformat() if question.expires_at else None,
        metadata={"tool": question.tool},
    )


def _approval(id: str, approval: Approval) -> Interrupt:
    question = f"Allow {approval.tool}? {approval.why or ''}".strip()
    return Interrupt(
        id=id,
        reason="operator_approval" if approval.operator else "tool_call",
        message=f"An operator must approve {approval.tool}." if approval.operator else question,
        tool_call_id=approval.id,
        response_schema=None if approval.operator else Decision.model_json_schema(),
        # A delegated child's call is not in the thread, so the interrupt itself says what is asked.
        metadata={"tool": approval.tool, "arguments": approval.arguments},
    )


def _parse(entries: Sequence[ResumeEntry]) -> tuple[Cursor, dict[str, ResumeEntry]]:
    cursors, by_subject = set(), {}
    for entry in entries:
        if not (match := _ID.fullmatch(entry.interrupt_id)):
            raise NotFound("resume: there is no such interrupt. Send the ids that the last run ended with.")
        cursors.add(Cursor(match[1], int(match[2])))
        by_subject[match[3]] = entry
    if len(cursors) > 1 or len(by_subject) < len(entries):
        raise InvalidRequest("resume: answer each interrupt of the last run once, and no others.")
    return cursors.pop(), by_subject


def _decision(entry: ResumeEntry) -> Decision:
    try:
        return Decision.model_validate({"approved": False} if entry.status == "cancelled" else entry.payload)
    except ValidationError as error:
        raise InvalidRequest(f'resume: a payload must be like {{"approved": true}}. {explain(error)}.') from None


async def take_input(client: Client, run: ag.RunAgentInput, agent: str | None) -> list[Cursor]:
    """Act on the input, and give the cursors that the run shows: an interrupted turn's, then the newest turn's."""
    if not is_id(run.thread_id):
        raise InvalidRequest("threadId: must be 1 to 200 characters, with no control characters and no '/'.")
    said = [each for each in run.messages if isinstance(each, ag.UserMessage | ag.AssistantMessage)]
    new = await _new(client, run.thread_id, said)
    interrupted = await (
        _resume(client, run.thread_id, run.resume) if run.resume else _interrupted(client, run.thread_id)
    )
    has_results = interrupted is not None and await _give_results(client, run, interrupted, has_moved_on=bool(new))
    turn: Turn | None = None
    if new:
        messages = [await _message(each) for each in new]
        turn = await client.start(
            "\n\n".join(message.content for message in messages),
            attachments=[file for message in messages for file in message.attachments or ()],
            conversation_id=run.thread_id,
            turn_id=_turn_id(run.thread_id, new[-1]),
            source="ag-ui",
            agent=agent,
            client_tools=[
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters or _NO_PARAMETERS}
                for tool in run.tools or ()
            ],
            history=await _history(client, run.thread_id, said[: -len(new)]),
        )
    elif asked := [each for each in said if isinstance(each, ag.UserMessage)]:
        turn = await _turn(client, run.thread_id, asked[-1])

    if interrupted and turn and turn.created_at > (await client.turn(interrupted.turn_id)).created_at:
        return [interrupted, Cursor(turn.id)]
    if interrupted and (run.resume or has_results or not turn):
        return [interrupted]
    if turn:
        return [Cursor(turn.id)]
    raise InvalidRequest("messages: nothing is new. End the thread with a user message, or send `resume`.")


async def _give_results(client: Client, run: ag.RunAgentInput, cursor: Cursor, *, has_moved_on: bool) -> bool:
    """Answer the calls of the front end's own tools. One that it passes over must not block the thread for good."""
    results = {each.tool_call_id: each for each in run.messages if isinstance(each, ag.ToolMessage)}
    given = False
    for question in (await client.turn(cursor.turn_id)).questions:
        result, is_theirs = results.get(question.tool_call_id), question.prompt == Declared.prompt(question.tool)
        if question.from_user and (result or (is_theirs and has_moved_on)):
            told = "The front end did not run it."
            if result:
                told = f"Error: {result.error}" if result.error else _text(result)
            await client.answer(cursor.turn_id, question.key, cut(told, MAX_ANSWER // 2))
            given = True
    return given


async def _new(
    client: Client, thread_id: str, said: Sequence[ag.UserMessage | ag.AssistantMessage]
) -> list[ag.UserMessage]:
    """The user messages at the end. A turn that ended with no reply leaves an old one just before them."""
    new: list[ag.UserMessage] = []
    for message in reversed(said):
        if not isinstance(message, ag.UserMessage) or await _turn(client, thread_id, message):
            break
        new.insert(0, message)
        if len(new) > MAX_NEW_MESSAGES:
            raise InvalidRequest(f"messages: a run takes at most {MAX_NEW_MESSAGES} new user messages. Join them.")
    return new


async def _interrupted(client: Client, thread_id: str) -> Cursor | None:
    """Find the thread's open interrupt. A reloaded page has forgotten it, and a new turn would wait behind it."""
    page = await client.turns(conversation_id=thread_id, status=("waiting", "paused"))
    return next((Cursor(each.id, each.last_event_id) for each in page.items if each.id.startswith(TURN_PREFIX)), None)


async def _history(
    client: Client, thread_id: str, earlier: Sequence[ag.UserMessage | ag.AssistantMessage]
) -> list[Message]:
    """Give the earlier messages of a thread that began elsewhere. Once it is a conversation, the store's count."""
    try:
        if earlier:
            await client.conversation(thread_id, context=True)
    except NotFound:
        return [message for each in earlier if (message := await _message(each)).content]
    return []


async def _turn(client: Client, thread_id: str, message: ag.UserMessage) -> Turn | None:
    try:
        return await client.turn(_turn_id(thread_id, message))
    except NotFound:
        return None


def _turn_id(thread_id: str, message: ag.UserMessage) -> str:
    """Derive a turn's id from its message. The text is part of it, so that an edited message is a new one."""
    return TURN_PREFIX + digest(thread_id, clean(message.id), _text(message))


async def _message(said: ag.UserMessage | ag.AssistantMessage) -> Message:
    if not isinstance(said.content, list):
        return Message(role=said.role, content=_text(said))
    texts, attachments = [], []
    for part in said.content:
        if isinstance(part, ag.TextPart):
            texts.append(part.text)
        elif attachment := _attachment(part):
            attachments.append(attachment)
        else:
            texts.append(f"[An attached {part.type} is left out: only images, PDFs and text sent as data are read.]")
    return await asyncio.to_thread(user_message, clean("\n".join(texts)), attachments)


def _attachment(part: object) -> Attachment | None:
    if not isinstance(part, ag.ImagePart | ag.DocumentPart):
        return None
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    prefix = "data:;base64," if isinstance(part.source, ag.DataSource) else ""
    try:
        return Attachment.from_url(prefix + part.source.value, name if isinstance(name, str) else None)
    except ValueError:
        return None


def _text(message: ag.UserMessage | ag.AssistantMessage | ag.ToolMessage) -> str:
    if not isinstance(message.content, list):
        return clean(message.content or "")
    # Stored turns have ids made from these very words.
    return clean(
        "\n".join(
            part.text if isinstance(part, ag.TextPart) else f"[An attached {part.type} is left out: only text is read.]"
            for part in message.content
        )
    )
