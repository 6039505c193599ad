"""The invariants, checked with only the HTTP API, the ledger, the files, the webhooks and what the model was asked."""

import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

from benchmarks.chaos.agent import serials
from benchmarks.chaos.tools import CARD
from benchmarks.chaos.users import turn_path
from perdure.types.messages import Message, unpaired

_ENTRY = r"entry-\d+-\d+"
_COUNTED = ("compacted", "steered", "paused", "approval_answered", "question_answered", "message_discarded")
_PAIRS = [("TEXT_MESSAGE_START", "TEXT_MESSAGE_END"), ("REASONING_START", "REASONING_END")]


async def audit(users, systems, agent, receiver, ledgers):
    """The breaches of each invariant, and how much work they were looked for in."""
    listed = await users.everything("/v1/conversations")
    saved = {each["id"]: await _messages(users, each["id"]) for each in listed}
    turns = {turn["id"]: turn for id in saved for turn in await users.everything("/v1/turns", conversation_id=id)}
    logs = {id: [each async for each in users.events(id)] for id, turn in turns.items() if turn["end_reason"]}
    ledger, keys = (_lines(ledgers / name) for name in ("ledger", "keys"))
    stopped = {story.id for story in users.stories if story.asked_to_stop}
    events = [event for log in logs.values() for _, event in log]
    breaches = {
        "turns stuck": [id for id, turn in turns.items() if not turn["end_reason"]],
        "turns lost": [story.id for story in users.stories if _is_lost(story, turns, saved, logs)],
        "turns that failed or stopped unasked": [
            f"{id}: {turn['end_reason']}, {turn['error']}"
            for id, turn in turns.items()
            if (turn["status"] == "failed" and turn["end_reason"] != "check_failed")
            or (turn["status"] == "stopped" and not turn["parent_id"] and id not in stopped)
        ],
        "ledger lines twice": _repeated(ledger),
        "idempotent calls with two keys": _repeated(line.split()[0] for line in set(keys)),
        "stored replies asked for again": _asked_again(agent, events),
        "finished work missing from its conversation": _missing_work(saved, events, ledger),
        "outcomes that disagree with the ledger": _misreported(turns, logs, ledger),
        "turns completed with a check that failed or did not run": _unproven(users.stories, turns, ledgers),
        "calls that ran though a hook refused them": sorted(agent.refused & set(ledger)),
        "requests or events with what a hook removed": agent.leaks + [each for each in events if CARD in str(each)],
        "steering messages lost or doubled": _bad_steering(users.stories, saved),
        "conversations not valid to send": [id for id, messages in saved.items() if unpaired(messages)],
        "logs that do not end properly": [id for id, log in logs.items() if not _is_sound(log)],
        "readers that missed or repeated an event": [
            story.id for story in users.stories if story.id in logs and story.heard != logs[story.id]
        ],
        "finished files missing from a diff, the workspace or a branch": await _missing_files(users, turns, logs),
        "changes missed, or delivered out of order": _bad_deliveries(turns, await users.changes(), receiver.taken),
    }
    theirs, their_work = await systems.audit(turns, logs)
    breaches |= theirs
    kinds = Counter(event.get("name") or event["type"] for event in events)
    work = {
        "turns": len(turns),
        "delegated": sum(bool(turn["parent_id"]) for turn in turns.values()),
        "of tenants": sum(bool(turn["tenant"]) for turn in turns.values()),
        "completed on a check": sum(bool(turn["check"] and turn["status"] == "completed") for turn in turns.values()),
        "checks that failed": sum(event.get("name") == "checked" and not event["value"]["passed"] for event in events),
        "files": sum(len(_written(log)) for log in logs.values()),
        **{f"model calls in {api}": count for api, count in Counter(each.api for each in agent.asked).items()},
        **their_work,
        "calls that a hook refused": len(agent.refused),
        "webhooks": len(receiver.taken),
        "ledger lines": len(ledger),
        "unknown outcomes": sum(event.get("metadata", {}).get("outcome") == "unknown" for event in events),
        **{kind: kinds[kind] for kind in _COUNTED},
    }
    return breaches, work


async def _messages(users, conversation_id):
    conversation = (await users.insist("GET", f"/v1/conversations/{quote(conversation_id, safe='')}")).json()
    return [Message(**each) for each in conversation["messages"]]


def _is_lost(story, turns, saved, logs):
    if story.id not in turns:
        return True
    if story.id not in logs:
        return False
    was_saved = any(event.get("name") == "conversation_saved" for _, event in logs[story.id])
    if not was_saved:  # only a turn that was stopped before it ran may save nothing
        return not story.asked_to_stop or any(event["type"] != "CUSTOM" for _, event in logs[story.id][1:-1])
    return [message.content for message in saved[story.conversation_id]].count(story.task) != 1


def _asked_again(agent, events):
    """A reply is stored by the time that the log has its calls or gives it as the answer."""
    texts, stored_at = defaultdict(str), {}
    for event in events:
        if event["type"] == "TEXT_MESSAGE_CONTENT":
            texts[event["messageId"]] += event["delta"]
        elif event["type"] == "TOOL_CALL_START" or event.get("name") == "final_response":
            text = event["value"]["text"] if "value" in event else texts[event["parentMessageId"]]
            stored_at[serials(text)[0]] = event["timestamp"] / 1000
    last_asked = {asked.request: asked.at for asked in agent.asked}
    late = {serial: last_asked[agent.asked[serial].request] - at for serial, at in stored_at.items()}
    return [f"reply-{serial}, {seconds:.2f} s after it was stored" for serial, seconds in late.items() if seconds > 0]


def _missing_work(saved, events, ledger):
    messages = [message for each in saved.values() for message in each]
    asked_for = set(re.findall(_ENTRY, " ".join(str(message.tool_calls) for message in messages)))
    results = [message.content for message in messages if message.role == "tool"]
    announced = [event["content"] for event in events if event["type"] == "TOOL_CALL_RESULT"]
    reported = re.findall(f"appended ({_ENTRY})", " ".join(results))
    return [*(set(ledger) - asked_for), *(set(reported) - set(ledger)), *(Counter(announced) - Counter(results))]


def _misreported(turns, logs, ledger):
    """A call of our own tools is in the ledger if it is reported as done, and not if as failed. Or it is listed."""
    wrong, ledger = [], set(ledger)
    for id, log in logs.items():
        events = [event for _, event in log]
        ours = {each["toolCallId"] for each in events if each.get("toolCallName", "").startswith("append")}
        arguments = {each["toolCallId"]: each["delta"] for each in events if each["type"] == "TOOL_CALL_ARGS"}
        listed = {each["key"] for each in turns[id]["unknown_outcomes"]}
        late = {each["key"]: each["outcome"] for each in turns[id]["late_results"]}
        for event in events:
            if event["type"] == "TOOL_CALL_RESULT" and (key := event["toolCallId"]) in ours - listed:
                entry, outcome = re.search(_ENTRY, arguments[key])[0], late.get(key, event["metadata"]["outcome"])
                wrong += [f"{entry}: {outcome}"] * ((outcome == "ok") != (entry in ledger))
    return wrong


def _unproven(stories, turns, ledgers):
    """A turn that follows from late steering has the same command, so its runs are in the ledger under that name."""
    passes = Counter(line.split()[0] for line in _lines(ledgers / "checks") if line.endswith(" 0"))
    last, unproven = dict(line.split() for line in _lines(ledgers / "checks")), []
    for story in (story for story in stories if story.has_check and story.id in turns):
        line = [turns[story.id]]
        while follower := turns.get(line[-1]["followed_by"]):
            line.append(follower)
        completed = [turn for turn in line if turn["status"] == "completed"]
        passed = [turn for turn in completed if turn["check"] and turn["check"]["passed"]]
        is_proven = len(completed) == len(passed) <= passes[story.id]
        unproven += [story.id] * (not is_proven or (line[-1] in completed and last[story.id] != "0"))
    return unproven


async def _missing_files(users, turns, logs):
    """A diff may lack a file only if it says that it has a gap. A copy's files must reach the workspace or a branch."""
    missing, roots = [], [turn for turn in turns.values() if turn["id"] in logs and not turn["parent_id"]]
    for turn in roots:  # each conversation's newest comes first
        family = [id for id, each in turns.items() if turn["id"] in (id, each["parent_id"])]
        diff = (await users.insist("GET", turn_path(turn["id"], "diff"), params={"format": "stat"})).json()
        branch = turn["conversation_id"] if Path(turn["workspace"] or "/", ".git").exists() else None
        if diff["isolated"] and turn is next(
            each for each in roots if each["conversation_id"] == turn["conversation_id"]
        ):
            applied = await users.insist("POST", turn_path(turn["id"], "apply"), json={"branch": branch})
            assert applied.is_success or (branch and "changed no file" in applied.text), applied.text
        for entry in (entry for id in family for entry in _written(logs[id])):
            if not (diff["gaps"] or entry in (each["path"] for each in diff["files"])):
                missing.append(f"{entry} from the diff of {turn['id']}")
            if _content(turn["workspace"], branch, entry) != entry + "\n":
                missing.append(f"{entry} from the {'branch' if branch else 'workspace'} of {turn['id']}")
    return missing


def _content(workspace, branch, name):
    if branch:
        return subprocess.run(["git", "show", f"{branch}:{name}"], cwd=workspace, capture_output=True, text=True).stdout
    return "\n".join([*_lines(Path(workspace, name)), ""])


def _written(log):
    results = " ".join(event["content"] for _, event in log if event["type"] == "TOOL_CALL_RESULT")
    return re.findall(f"(?:appended|bytes to) ({_ENTRY})", results)


def _bad_steering(stories, saved):
    said = " ".join(message.content for each in saved.values() for message in each if message.role == "user")
    steering = [each for story in stories for each in story.steering.items()]
    return [text for text, acknowledged in steering if not acknowledged <= said.count(text) <= 1]


def _bad_deliveries(turns, feed, taken):
    due, heard = defaultdict(list), defaultdict(list)
    for found, changes in ((due, filter(_is_sent, feed)), (heard, {each["id"]: each for each in taken}.values())):
        for change in changes:
            found[change["turn"]["id"]].append((change["id"], change["type"]))
    endings = Counter(change["turn"]["id"] for change in feed if change["type"] == "turn.ended")
    wrong = [id for id, turn in turns.items() if not turn["parent_id"] and (heard[id] != due[id] or endings[id] != 1)]
    return [f"{id}: {endings[id]} endings; due {due[id]}, heard {heard[id]}" for id in wrong]


def _is_sent(change):
    """A batch speaks for its items, unless one needs a person."""
    turn = change["turn"]
    is_paused = any(wait["kind"] == "pause" and not wait["expires_at"] for wait in turn["waits"])
    needs_a_person = is_paused or turn["approvals"] or any(question["from_user"] for question in turn["questions"])
    return "batch" in change or not turn["batch_id"] or needs_a_person


def _is_sound(log):
    kinds = [event.get("name") or event["type"] for _, event in log]
    endings = [at for at, kind in enumerate(kinds) if kind in ("RUN_FINISHED", "RUN_ERROR")]
    return (
        [id for id, _ in log] == list(range(1, len(log) + 1))
        and endings == [len(log) - 1]
        and kinds.count("stream_draining") == 1
        and kinds.count("TOOL_CALL_START") == kinds.count("TOOL_CALL_RESULT")
        and all(kinds.count(start) == kinds.count(end) for start, end in _PAIRS)
    )


def _repeated(values):
    return [value for value, count in Counter(values).items() if count > 1]


def _lines(path):
    return path.read_text().splitlines() if path.exists() else []
