"""A conversation as it is shown. It is a view of the transcript and the journals, and stores nothing.

The transcript gives the order: an item's id is its message's position in the history. Each turn covers a stretch of
positions, and its journal adds what a message lacks, such as a call's outcome. A pruned turn or an imported history
has no such entries, and shows its messages alone. A live turn's newest messages are still only in its journal.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import NamedTuple

from perdure.errors import InvalidRequest
from perdure.store import conversations, journal, lists, transcript, turns
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction, check_limit
from perdure.store.transcript import Outline
from perdure.text import headline
from perdure.turns import receipts, views
from perdure.types import journal as entry
from perdure.types.conversations import (
    CallItem,
    Choices,
    Decision,
    Item,
    Items,
    Mark,
    NoteItem,
    ReplyItem,
    TurnItem,
    UserItem,
)
from perdure.types.events import Event
from perdure.types.journal import Entries
from perdure.types.messages import Message, ToolCall
from perdure.types.steps import Step
from perdure.types.turns import Turn
from perdure.types.waits import child_id

LIVE_OUTPUT = 30_000
OURS = "[perdure] "
SUMMARISED = "Older messages were summarised for the model."
FORKED = "The fork begins here."
NOTES = {
    "model_changed": "Asking {model} instead. {reason}",
    "left_out": "{model} is asked without {name}. {reason}",
    "window_guessed": "The window of {model} is a guess of {window} tokens.",
    "signal_ignored": "The signal {signal} was ignored. {reason}",
    "snapshots_limited": "{reason}",
}


class _Stretch(NamedTuple):
    """The positions of a turn's messages, from `start` up to `end`. One that saved nothing has none."""

    turn: lists.Beginning
    start: int
    end: int


@dataclass
class _Facts:
    """What the journals say of a page's messages."""

    steps: dict[int, tuple[str, Step]] = field(default_factory=dict)
    """The turn and the step of the reply at each position."""
    notes: defaultdict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Those that come before each position."""
    receipts: defaultdict[str, Entries] = field(default_factory=lambda: defaultdict(Entries))
    output: defaultdict[str, str] = field(default_factory=lambda: defaultdict(str))
    turns: dict[str, Turn] = field(default_factory=dict)


def of_conversation(tx: Transaction, id: str, limit: int, before: str | None) -> Items:
    return _page(tx, id, conversations.get(tx, id), None, limit, before)


def of_turn(tx: Transaction, id: str, limit: int, before: str | None) -> Items:
    turn = turns.get(tx, id)
    return _page(tx, turn.conversation_id, conversations.find(tx, turn.conversation_id), turn, limit, before)


def _page(
    tx: Transaction, id: str, conversation: ConversationRow | None, only: TurnRow | None, limit: int, before: str | None
) -> Items:
    check_limit(limit)
    if before is not None and not (before.isascii() and before.isdigit() and len(before) < 16):
        raise InvalidRequest("before: must be the `earlier` of a page of these items.")
    is_apart = bool(only and only.ephemeral)
    own = lists.beginnings(tx, id, only.id if only and is_apart else None)
    unsaved = next((turns.get(tx, each.id) for each in own if each.is_open or is_apart), None)
    progress = receipts.progress(tx, unsaved) if unsaved else None
    outline = transcript.outline(tx, progress.step.head if progress else conversation.head if conversation else None)
    size = len(outline.hashes)
    stretches = _stretches(tx, outline, own, size)
    inherited = _stretches(tx, outline, _inherited(tx, conversation), stretches[0].start if stretches else size)

    first, last = next(((each.start, each.end) for each in stretches if only and each.turn.id == only.id), (0, size))
    end = min(last, int(before or last))
    start = max(first, end - limit)
    while first < start < end and transcript.message(tx, outline.hashes[start]).role == "tool":
        start -= 1  # a result stays with its call
    messages = transcript.several(tx, outline.hashes[start:end])
    wanted = [each for each in stretches if not only or each.turn.id == only.id]
    # A turn's item is on the page of its last message.
    closing = [each for each in wanted if start < each.end <= end or each.end == start == first]
    on_page = [each for each in (*inherited, *wanted) if each.start < end and each.end > start]
    entries = _entries(tx, outline, [*on_page, *closing], start, end)
    ends = {each.turn.id: each.end for each in (*on_page, *closing)}
    facts = _facts(tx, outline, entries, ends, [each.turn.id for each in closing])

    streaming: list[Item] = []
    if unsaved and progress and any(each.turn.id == unsaved.id for each in closing):
        step = progress.step
        messages += [transcript.restore_message(tx, each) for each in (*step.new, *step.result_messages())]
        messages += [transcript.restore_message(tx, each) for each in progress.steering]
        streaming = [*_streaming(tx, unsaved, step, facts, start + len(messages))]
    refusals = {each.end for each in (*inherited, *stretches) if each.turn.end_reason == "refused"}
    for at in outline.summaries - refusals:
        facts.notes[at].append(SUMMARISED)
    if conversation and conversation.is_fork and not only:
        facts.notes[stretches[0].start if stretches else size].append(FORKED)

    items: list[Item] = []
    endings = _turn_items(tx, closing, entries, facts)
    tasks = {each.start for each in (*inherited, *stretches) if each.turn.has_message}
    for at, message in enumerate(messages, start):
        items += [endings.pop(0)[1] for _ in [*takewhile(lambda each: each[0] <= at < size, endings)]]  # noqa: B023
        items += _notes(facts, at)
        items += _said(tx, at, message, messages[at - start + 1 :], facts, is_task=at in tasks)
    items += [each for at in sorted(facts.notes) if at >= size == end for each in _notes(facts, at)]
    return Items(
        conversation=views.summary(tx, conversation) if conversation and not is_apart else None,
        choices=Choices(**dict(turns.request(tx, own[-1].id))) if own else Choices(),
        items=[*items, *streaming, *(item for _, item in endings)],
        earlier=str(start) if start > first else None,
    )


def _inherited(tx: Transaction, conversation: ConversationRow | None) -> list[lists.Beginning]:
    """Return the turns that saved a fork's messages before it was made."""
    found: list[lists.Beginning] = []
    while conversation and conversation.is_fork and conversation.parent_id:
        made_at, theirs = conversation.created_at, lists.beginnings(tx, conversation.parent_id)
        found[:0] = [each for each in theirs if each.saved_revision and each.created_at <= made_at]
        conversation = conversations.find(tx, conversation.parent_id)
    return found


def _stretches(tx: Transaction, outline: Outline, found: Sequence[lists.Beginning], end: int) -> list[_Stretch]:
    """Go from the newest turn. Each ends where the next one begins."""
    stretches: list[_Stretch] = []
    headlines: list[str] = []
    for turn in reversed(found):
        start = None
        if turn.first_step and (turn.saved_revision or turn.is_open or turn.ephemeral):
            start = outline.places.get(turn.first_step.head)
            start = start and start - turn.has_message
        elif turn.started_at and turn.has_message and not turn.first_step:  # format 1 kept only its title
            said = [] if headlines else transcript.several(tx, outline.hashes[:end])
            headlines = headlines or [headline(each.content) * (each.role == "user") for each in said]
            start = next((at for at in reversed(range(end)) if headlines[at] == turn.title), None)
        stretches.append(_Stretch(turn, end if start is None else min(start, end), end))
        end = stretches[-1].start
    return stretches[::-1]


def _entries(
    tx: Transaction, outline: Outline, stretches: Sequence[_Stretch], start: int, end: int
) -> defaultdict[str, Entries]:
    """Read these turns' entries. Of one that reaches past the page, read only from a reply before it to one after."""
    bounds = {}
    for turn, *_ in (each for each in stretches if each.start < start or each.end > end):
        replies = [(outline.places.get(hash, 0), event) for hash, event in journal.replies(tx, turn.id)]
        after = max((event for place, event in replies if 0 < place <= start), default=0)
        bounds[turn.id] = after, min((event for place, event in replies if place > end), default=None)
    return journal.facts(tx, {each.turn.id for each in stretches}, bounds, NOTES)


def _facts(
    tx: Transaction, outline: Outline, entries: dict[str, Entries], ends: dict[str, int], closing: list[str]
) -> _Facts:
    """A turn says nothing of what lies past its end, though a fork's reply there may be the very same as its own."""
    facts, children = _Facts(), []
    for turn_id, own in entries.items():
        notes: list[str] = []
        for each in own:
            if isinstance(each, entry.Streamed):
                notes += [_note(event) for event in each.events if event.name in NOTES]
            if isinstance(each, entry.Replied):
                step, reply = each.result.step, each.result.step.reply
                place = outline.places.get(step.head, 0)
                if reply and (reply.calls or reply.text.strip()) and 0 < place <= ends[turn_id]:
                    facts.steps[place - 1] = turn_id, step
                    facts.notes[place - 1], notes = notes, []
                    children += [child_id(turn_id, call.key) for call in step.calls if call.kind != "read"]
            else:
                facts.receipts[each.key.partition("/")[0]].append(each)
        if notes and turn_id in closing and not own.last(entry.Ended):
            facts.notes[len(outline.hashes)] += notes
    facts.turns = {each.id: each for each in views.several(tx, [*closing, *children])}
    return facts


def _note(event: Event) -> str:
    value = event.value or {}
    return NOTES[event.kind].format_map(value | {"name": value.get("name") or value.get("part")})


def _notes(facts: _Facts, at: int) -> list[NoteItem]:
    return [NoteItem(id=f"{at}/note/{n}", text=text) for n, text in enumerate(facts.notes.pop(at, ()))]


def _streaming(tx: Transaction, turn: TurnRow, step: Step, facts: _Facts, at: int) -> Iterator[ReplyItem]:
    """Add the running calls' output to `facts`, and give the reply that is on its way."""
    parts = defaultdict[str, str](str)
    for event in journal.streamed(tx, turn):
        if event.name == "tool_progress" and event.value:
            key = str(event.value["toolCallId"])
            facts.output[key] = (facts.output[key] + str(event.value["text"]))[-LIVE_OUTPUT:]
        elif turn.streaming and (event.message_id or "").startswith(turn.streaming):
            parts[event.type] += event.delta or ""
    if turn.streaming:
        text, reasoning = parts["TEXT_MESSAGE_CONTENT"], parts["REASONING_MESSAGE_CONTENT"]
        number = step.iteration + 1 + bool(step.reply)
        yield ReplyItem(id=str(at), text=text, reasoning=reasoning, step=number, message_id=turn.streaming)


def _said(
    tx: Transaction, at: int, message: Message, following: Sequence[Message], facts: _Facts, *, is_task: bool
) -> Iterator[Item]:
    text, reasoning = message.content, message.reasoning_content or ""
    if message.role == "user" and text.startswith(OURS) and not is_task:
        yield NoteItem(id=str(at), text=text.removeprefix(OURS))
    elif message.role == "user":
        yield UserItem(id=str(at), text=text, attachments=message.attachments or [])
    elif message.role == "assistant":
        turn_id, step = facts.steps.get(at, ("", None))
        number, keys = step.iteration + 1 if step else None, [call.key for call in step.calls] if step else []
        if text.strip() or reasoning:
            yield ReplyItem(id=str(at), text=text, reasoning=reasoning, step=number)
        results = [*takewhile(lambda each: each.role == "tool", following)]
        calls = message.tool_calls or []
        for n, call in enumerate(calls):
            # Results are in call order, but a live step has only some of them. Those are in its receipts too.
            result = results[n] if len(results) == len(calls) else None
            item = _call(tx, f"{at}/{n}", call, result, keys[n] if n < len(keys) else None, facts)
            child = facts.turns.get(child_id(turn_id, item.key)) if item.key else None
            yield item.model_copy(update={"step": number, "child": child})


def _call(tx: Transaction, id: str, call: ToolCall, result: Message | None, key: str | None, facts: _Facts) -> CallItem:
    receipt = facts.receipts[key] if key else Entries()
    started, finished = receipt.last(entry.Started), receipt.last(entry.Finished)
    answered = receipt.last(entry.Answered)
    claimed, recorded = receipt.last(entry.Claimed), finished.result if finished else None
    retries = [event.value for event in claimed.events if event.name == "retrying"] if claimed and not finished else []
    output = transcript.restore(tx, recorded.content, recorded.whole) if recorded and not result else None
    is_edited = started and started.edited is not None
    return CallItem(
        id=id,
        key=key,
        tool=call.function.name,
        arguments=json.dumps(started.edited) if started and is_edited else call.function.arguments,
        state=recorded.outcome if recorded else "finished" if result else "running" if started else "pending",
        started_at=datetime.fromtimestamp(started.at, UTC) if started else None,
        seconds=finished.seconds if finished else None,
        output=result.content if result else facts.output[key or ""] if output is None else output,
        attachments=(result.attachments if result else recorded.attachments if recorded else None) or [],
        retrying=next((str(value["reason"]) for value in retries if value), None),
        decision=Decision.of(answered.answer)
        if answered and answered.wait and answered.wait.kind == "approval"
        else None,
    )


def _turn_items(
    tx: Transaction, closing: Sequence[_Stretch], entries: defaultdict[str, Entries], facts: _Facts
) -> list[tuple[int, TurnItem]]:
    """Give each turn's item, with the position that it comes before."""
    retries, found = lists.retries(tx, [each.turn for each in closing]), []
    for (turn, _, end), own in ((each, entries[each.turn.id]) for each in closing):
        marks = [*_marks(own)]
        for _, at, where in (each for each in retries if each[0] == turn.id):
            marks.append(Mark(action="retried", at=_moment(at), conversation_id=tx.reach.shown(where)))
        item = TurnItem(
            id=f"turn/{tx.reach.shown(turn.id)}",
            turn=facts.turns[turn.id],
            behind=turn.place == "behind",
            checking=not turn.end_reason and _is_checking(own),
            marks=sorted(marks, key=lambda mark: mark.at),
            delegated=views.delegated(tx, turns.get(tx, turn.id)) if turn.children else [],
        )
        found.append((end, item))
    return found


def _marks(own: Entries) -> Iterator[Mark]:
    for each in own:
        if isinstance(each, entry.Undone):
            yield Mark(action="redone" if each.redone else "undone", at=_moment(each.at))
        elif isinstance(each, entry.Applied):
            yield Mark(action="applied", at=_moment(each.at))


def _is_checking(own: Entries) -> bool:
    checks = [each for each in own if isinstance(each, entry.CheckStarted | entry.Checked)]
    return bool(checks) and isinstance(checks[-1], entry.CheckStarted)


def _moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
