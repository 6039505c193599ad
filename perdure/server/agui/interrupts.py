"""An approval, a question or a pause as an AG-UI interrupt, and what the answer to one does."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ag_ui.core import Interrupt, ResumeEntry
from pydantic import Field, StrictBool, ValidationError

from perdure.client import Client
from perdure.errors import Forbidden, InvalidRequest, NotFound, explain
from perdure.server.parameters import Strict
from perdure.types.turns import Approval, Question, Turn

TURN_PREFIX = "agui-"
"""Marks the turns that /ag-ui started. It acts on no others."""

_ID = re.compile(rf"({TURN_PREFIX}\w+):([0-9]{{1,18}}):([\w-]+)", re.ASCII)
_PAUSE = "pause"
_DECLINED = "The user chose not to answer."


class Stretch(NamedTuple):
    """A turn's log after an event."""

    turn_id: str
    after: int = 0


class Decision(Strict):
    """The answer to one approval."""

    approved: StrictBool
    reason: str | None = Field(default=None, max_length=4096)
    """Why not, for the model."""


def pending(turn: Turn) -> list[Interrupt]:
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


async def answer(client: Client, thread_id: str, entries: Sequence[ResumeEntry]) -> Stretch:
    """Act on a run's `resume`, and give the place to go on from. An interrupt settled elsewhere is passed over."""
    stretch, by_subject = _parse(entries)
    turn = await client.turn(stretch.turn_id)
    if turn.conversation_id != thread_id or stretch.after > turn.last_event_id - bool(turn.end_reason):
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
    return stretch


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
    return Interrupt(
        id=id,
        reason="operator_approval" if approval.operator else "tool_call",
        message=f"An operator must approve {approval.tool}." if approval.operator else f"Allow {approval.tool}?",
        tool_call_id=approval.id,
        response_schema=None if approval.operator else Decision.model_json_schema(),
        # A delegated child's call is not in the thread, so the interrupt itself says what is asked.
        metadata={"tool": approval.tool, "arguments": approval.arguments},
    )


def _parse(entries: Sequence[ResumeEntry]) -> tuple[Stretch, dict[str, ResumeEntry]]:
    stretches, by_subject = set(), {}
    for entry in entries:
        if not (match := _ID.fullmatch(entry.interrupt_id)):
            raise NotFound("resume: there is no such interrupt. Send the ids that the last run ended with.")
        stretches.add(Stretch(match[1], int(match[2])))
        by_subject[match[3]] = entry
    if len(stretches) > 1 or len(by_subject) < len(entries):
        raise InvalidRequest("resume: answer each interrupt of the last run once, and no others.")
    return stretches.pop(), by_subject


def _decision(entry: ResumeEntry) -> Decision:
    try:
        return Decision.model_validate({"approved": False} if entry.status == "cancelled" else entry.payload)
    except ValidationError as error:
        raise InvalidRequest(f'resume: a payload must be like {{"approved": true}}. {explain(error)}.') from None
