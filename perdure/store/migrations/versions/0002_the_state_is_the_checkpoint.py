"""The workflow's state becomes the checkpoint.

Each unfinished turn's steps, receipts and steering messages are turned into the state that its new workflow starts
with. The columns that format 1 needs are dropped, so a worker of that format which is still up can do nothing.
"""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy import BigInteger, Boolean, Double, LargeBinary, Text

revision = "0002"
down_revision = "0001"

_USAGE = ("prompt_tokens", "cached_tokens", "completion_tokens")
_DROPPED = ("place", "idle", "pauses", "iteration", "has_steers", "last_event", "attempt", "attempt_from")


def upgrade() -> None:
    for table in ("messages", "conversations", "turns"):
        op.execute(f"ALTER TABLE {table} RENAME COLUMN family TO tree")
    for table in ("messages", "conversations"):
        op.drop_index(f"ix_{table}_family", table)
        op.create_index(f"ix_{table}_tree", table, ["tree"])
    for table in ("conversations", "turns") if op.get_bind().dialect.name == "postgresql" else ():
        op.execute(f"CREATE SEQUENCE {table}_numbers")
        op.execute(f"SELECT setval('{table}_numbers', max(number)) FROM {table}")
    for name in ("execution", "follows", "first_step", "waits", "late_results"):
        op.add_column("turns", sa.Column(name, Text))
    op.add_column("turns", sa.Column("usage", Text, nullable=False, server_default="{}"))
    op.add_column("conversations", sa.Column("project_prompt", Text))
    for table, name in (("conversations", "agent"), ("turns", "agent"), ("receipts", "wait"), ("workers", "catalogue")):
        op.add_column(table, sa.Column(name, Text))
    op.add_column("turns", sa.Column("is_typed", Boolean))
    op.add_column("workers", sa.Column("backend", BigInteger))
    op.add_column("workers", sa.Column("rescued_at", Double))
    for table in ("conversations", "turns"):
        op.add_column(table, sa.Column("tenant", Text))
        op.create_index(f"ix_{table}_tenant", table, ["tenant", "number"])
    op.create_index("ix_conversations_updated_at", "conversations", ["updated_at"])
    op.add_column("requests", sa.Column("taken_over", Text))
    op.execute(
        "UPDATE turns SET usage = '{' || " + " || ',' || ".join(f"""'"{n}": ' || {n}""" for n in _USAGE) + " || '}'"
    )

    for table, name in (("conversations", "copy_id"), ("conversations", "notices"), ("receipts", "span")):
        op.add_column(table, sa.Column(name, Text))
    op.add_column("receipts", sa.Column("undone_at", Double))
    op.create_index("ix_conversations_copy_id", "conversations", ["copy_id"])
    _table("copies", {"id": Text}, {"family": Text, "is_full": Boolean}, {"snapshot": Text, "applied": Text}, "family")
    _table("packs", {"family": Text, "snapshot": Text}, {"size": BigInteger, "data": LargeBinary}, {"since": Text})
    _table("blobs", {"hash": Text, "owner": Text}, {"data": LargeBinary}, {}, "owner")
    _table("seen", {"owner": Text, "path": Text}, {"version": Text}, {})
    place = {"number": BigInteger, "round": BigInteger, "task_queue": Text, "place": Text, "idle": Boolean}
    held = {
        "conversation_id": Text,
        "tenant": Text,
        **dict.fromkeys(("slot", "seat", "tenant_slot", "tenant_seat"), BigInteger),
    }
    _table("queue", {"turn_id": Text}, place | {"check_at": Double}, held, "conversation_id", "tenant", "check_at")
    op.create_index("ix_queue_place", "queue", ["task_queue", "place", "round", "number"])
    spent = {"day": BigInteger, "model": Text, **dict.fromkeys(_USAGE, BigInteger)}
    _table("usage", {"id": Text}, spent, {"tenant": Text, "cost": Double}, "day")
    op.create_index("ix_usage_tenant", "usage", ["tenant", "day"])
    day, sums = "CAST(created_at AS BIGINT) / 86400", ", ".join(f"sum({name})" for name in _USAGE)
    op.execute(
        f"INSERT INTO usage (id, day, model, {', '.join(_USAGE)}) SELECT 'day-' || ({day}), {day}, 'unknown', {sums} "
        f"FROM turns WHERE parent_id IS NULL AND prompt_tokens + completion_tokens > 0 GROUP BY {day}"
    )
    _table("tallies", {"id": Text}, {"end_reason": Text, "turns": BigInteger}, {})
    op.execute(
        "INSERT INTO tallies SELECT end_reason, end_reason, count(*) FROM turns WHERE end_reason <> '' GROUP BY 1"
    )
    left, pending = {"traces": Text, "created_at": Double, "namespace_id": Text}, {"turn_id": Text, "tenant": Text}
    _table("leftovers", {"id": Text}, left, pending | {"due_at": Double}, "created_at", "due_at")
    asked = {"asked": Text, "attempt": Text, "failing_since": Double, "result": Text}
    _table("asks", {"turn_id": Text, "number": BigInteger}, {"attempt_from": BigInteger, "failures": BigInteger}, asked)
    keys, sent = {"turn_id": Text, "signal": Text, "key": Text}, {"payload": Text, "unsent_since": Double}
    _table("inbox", keys, {"number": BigInteger, "taken": Boolean}, sent, "unsent_since")
    change, placed = {"turn_id": Text, "type": Text, "created_at": Double}, {"position": BigInteger, "turn": Text}
    _table("changes", {"number": BigInteger}, change, placed | {"tenant": Text}, "position", "turn_id", "created_at")
    op.create_index("ix_changes_tenant", "changes", ["tenant", "position"])
    if op.get_bind().dialect.name == "postgresql":
        op.execute("CREATE SEQUENCE changes_numbers")
    due = {"turn_id": Text, "task_queue": Text, "attempts": BigInteger, "due_at": Double}
    named = {"number": BigInteger, "outlet": Text}
    _table("deliveries", named, due, {"origin": Text, "error": Text}, "turn_id", "due_at")

    for at, turn in enumerate(_select("turns WHERE end_reason IS NULL ORDER BY place = 'running' DESC, number")):
        _take_over(turn, at)

    for table in ("steps", "steers"):
        op.drop_table(table)
    for table, index in (("turns", "place"), ("turns", "check_at"), ("receipts", "step")):
        op.drop_index(f"ix_{table}_{index}", table)
    op.create_index("ix_receipts_turn_id", "receipts", ["turn_id"])
    for name in (*_DROPPED, *_USAGE, "ending_from", "context_tokens", "check_at"):
        op.drop_column("turns", name)
    for name in ("iteration", "position", "call_id", "tool", "approval", "inline_limit", "refusal", "arguments"):
        op.drop_column("receipts", name)
    for name in ("asked", "answer", "always", "started_from"):
        op.drop_column("receipts", name)


def _take_over(turn: Any, at: int) -> None:
    id, place = turn["id"], turn["place"]
    queued = {"turn_id": id, "number": turn["number"], "task_queue": turn["task_queue"], "place": place, "check_at": 0}
    held = {"slot": at if place == "running" else None, "seat": at if place in ("behind", "ready") else None}
    conversation_id = None if turn["ephemeral"] else turn["conversation_id"]
    _insert("queue", **queued, **held, round=0, idle=bool(turn["idle"]), conversation_id=conversation_id)
    for steer in _select("steers WHERE turn_id = :id", id=id):
        text, whole = _shorten(id, steer["text"], 2000)
        message = {"id": steer["id"], "message": {"role": "user", "content": text}, "whole": whole}
        _post(id, "deliver", steer["id"], message, steer["number"], taken=bool(steer["seen"]))

    state: dict[str, Any] = {"children": 0, "always": {}, "answer": []}
    waits = []
    if turn["pause_reason"]:
        pause = {"key": "pause", "kind": "pause", "since": turn["created_at"], "deadline": turn["next_retry_at"]}
        waits.append(pause | {"reason": turn["pause_reason"], "text": turn["error"]})
    step = _step(turn, state, waits) if place != "behind" else None
    # A shutdown is left to its signal, which the takeover applies again.
    state["waits"] = {"open": {wait["key"]: wait for wait in waits if wait.get("reason") != "shutdown"}}
    plan = json.loads(_select("requests WHERE turn_id = :id", id=id)[0]["plan"] or "null")
    if plan and plan["limits"]["max_seconds"] and turn["started_at"]:
        state["deadline"] = turn["started_at"] + plan["limits"]["max_seconds"]
    if plan and turn["parent_id"]:
        _update("requests", "turn_id", id, plan=plan | {"depth": _depth(turn)})
    _update("requests", "turn_id", id, taken_over=state)
    _update("turns", "id", id, first_step=step, waits=waits, follows=id if turn["has_steers"] else None)


def _step(turn: Any, state: dict[str, Any], waits: list[dict[str, Any]]) -> dict[str, Any]:
    """The turn's newest step, with a receipt for its model call. What else the steps show goes into `state`."""
    id = turn["id"]
    rows = _select(
        "steps WHERE turn_id = :id AND iteration > :after ORDER BY iteration", id=id, after=turn["iteration"] - 4
    )
    for earlier in rows[:-1]:
        is_continued = json.loads(earlier["reply"])["cut_off"]
        state["answer"] = [*state["answer"], *filter(None, [_append(turn, earlier)])] if is_continued else []
    row, usage = rows[-1], {name: turn[name] for name in _USAGE}
    step = {
        "iteration": row["iteration"],
        "head": row["head"],
        "usage": usage,
        "context_tokens": turn["context_tokens"],
    }
    reply = json.loads(row["reply"] or "null")
    calls, kinds = [], {call["key"]: call["kind"] for call in reply["calls"]} if reply else {}
    for receipt in _select("receipts WHERE turn_id = :id ORDER BY iteration, position", id=id):
        key = receipt["key"]
        if receipt["always"]:
            state["always"][receipt["tool"]] = json.loads(receipt["answer"]) | {"key": key}
        if key in kinds:
            calls.append(_call(id, receipt, kinds[key], waits))
        elif receipt["tool"] == "delegate" and receipt["started_at"]:
            state["children"] += 1
    ask = {"turn_id": id, "number": 0, "attempt_from": turn["attempt_from"], "failures": 0}
    if reply:
        step |= {"asks": 1, "head": _append(turn, row) or row["head"], "reply": reply | {"calls": calls}}
        state["step"] = step
        _insert("asks", **ask, result={"model": "", "usage": {}, "step": step})
    else:
        _insert("asks", **ask, asked=step, attempt=turn["attempt"])
    return step


def _call(turn_id: str, receipt: Any, kind: str, waits: list[dict[str, Any]]) -> dict[str, Any]:
    key, inline = receipt["key"], receipt["inline_limit"]
    arguments, whole = _shorten(turn_id, receipt["arguments"], inline)
    approval = None if receipt["approval"] == "auto" or receipt["result"] else receipt["approval"]
    call = {"key": key, "id": receipt["call_id"], "tool": receipt["tool"], "arguments": arguments, "whole": whole}
    call |= {"kind": kind, "approval": approval, "refusal": receipt["refusal"], "inline": inline}
    if receipt["answer"]:
        _post(turn_id, "settle", key, json.loads(receipt["answer"]) | {"key": key})
    elif receipt["asked"]:
        waits.append({"key": key, "kind": "approval", "since": 0, "call": call})
    if result := json.loads(receipt["result"] or "null"):
        content, whole = _shorten(turn_id, result["content"], inline)
        _update("receipts", "key", key, result=result | {"content": content, "whole": whole})
    elif not receipt["started_at"]:
        op.get_bind().execute(sa.text("DELETE FROM receipts WHERE key = :key"), {"key": key})
    return call


def _append(turn: Any, step: Any) -> str | None:
    """Put a step's reply into the transcript, unless it is empty."""
    message = json.loads(step["message"])
    if not (message["content"].strip() or message.get("tool_calls")):
        return None
    body = json.dumps(message, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    parts = "".join(f"{len(part)}:{part}" for part in (step["head"] or turn["tree"], body, ""))
    hash = hashlib.sha256(parts.encode()).hexdigest()[:32]
    _insert("messages", hash=hash, tree=turn["tree"], parent=step["head"], copies=0, body=body)
    return hash


def _depth(turn: Any) -> int:
    return 1 + _depth(_select("turns WHERE id = :id", id=turn["parent_id"])[0]) if turn["parent_id"] else 0


def _shorten(turn_id: str, text: str, limit: int) -> tuple[str, str | None]:
    if len(text) <= limit:
        return text, None
    hash = hashlib.sha256(text.encode()).hexdigest()
    _insert("blobs", hash=hash, owner=turn_id, data=text.encode())
    return f"{text[:limit]}…", hash


def _post(turn_id: str, signal: str, key: str, payload: object, number: int = 0, *, taken: bool = False) -> None:
    _insert("inbox", turn_id=turn_id, signal=signal, key=key, payload=payload, number=number, taken=taken)


def _table(name: str, key: dict[str, Any], needed: dict[str, Any], optional: dict[str, Any], *indexed: str) -> None:
    columns = (key | needed | optional).items()
    op.create_table(
        name,
        *(sa.Column(each, kind, primary_key=each in key, nullable=each in optional) for each, kind in columns),
        *(sa.Index(f"ix_{name}_{each}", each) for each in indexed),
    )


def _select(source: str, **values: object) -> list[Any]:
    return list(op.get_bind().execute(sa.text(f"SELECT * FROM {source}"), values).mappings())


def _insert(table: str, **values: object) -> None:
    places = ", ".join(f":{name}" for name in values)
    _execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({places}) ON CONFLICT DO NOTHING", values)


def _update(table: str, key: str, id: str, **values: object) -> None:
    changes = ", ".join(f"{name} = :{name}" for name in values)
    _execute(f"UPDATE {table} SET {changes} WHERE {key} = :which", values | {"which": id})


def _execute(statement: str, values: dict[str, object]) -> None:
    encoded = {name: json.dumps(value) if isinstance(value, dict | list) else value for name, value in values.items()}
    op.get_bind().execute(sa.text(statement), encoded)
