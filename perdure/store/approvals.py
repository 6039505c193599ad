"""Approvals. Each lives on its call's receipt, and the first answer stands."""

import json

from sqlalchemy import select

from perdure.errors import Conflict, NotFound
from perdure.store import line, log, receipts
from perdure.store.schema import ReceiptRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import custom
from perdure.types.turns import Answer, Approval, is_id


def ask(tx: Transaction, turn_id: str, key: str, signalled: Answer | None) -> bool:
    """Whether the call has its answer. If not, the question is out and the turn waits without its slot."""
    tx.lock_line()
    turn, receipt = tx.live_turn(turn_id), tx.db.one(ReceiptRow, key)
    if receipt.answer is None and signalled:
        _record(tx, turn, receipt, signalled)
    if receipt.answer is None and not receipt.asked:
        standing = select(ReceiptRow.answer).where(
            ReceiptRow.turn_id == turn_id, ReceiptRow.tool == receipt.tool, ReceiptRow.always
        )
        receipt.answer = tx.db.value(standing.limit(1))
    if receipt.answer:
        return True
    if turn.status != "waiting":
        receipt.asked = True
        log.announce(tx, turn, custom("approval_requested", turnId=turn_id, **_approval(receipt).model_dump()))
    line.step_aside(tx, turn, "waiting")
    return False


def answer(tx: Transaction, turn_id: str, key: str, given: Answer) -> None:
    """Show at once what an `approve` signal will do, even if no worker is there to act on it."""
    tx.lock_line()
    receipt = tx.db.one(ReceiptRow, key)
    if receipt.answer is None:
        _record(tx, tx.live_turn(turn_id), receipt, given)
    _check_agrees(receipt, given)


def owner(tx: Transaction, turn_id: str, key: str, given: Answer) -> str | None:
    """The turn that waits for this answer: this one, or one that it delegated. None if it was already given."""
    turn = tx.turn(turn_id)
    receipt = tx.db.get(ReceiptRow, key) if is_id(key) else None
    asker = tx.turn(receipt.turn_id) if receipt and receipt.asked else None
    if receipt is None or asker is None or turn.id not in (asker.id, asker.parent_id, asker.root_id):
        raise NotFound(f"Turn {turn_id!r} has no approval {key[:200]!r}. `perdure turns show` lists its approvals.")
    if receipt.answer:
        _check_agrees(receipt, given)
        return None
    return tx.live_turn(asker.id).id


def unanswered(tx: Transaction, turn: TurnRow) -> list[Approval]:
    if turn.status not in ("waiting", "paused"):
        return []
    return [_approval(receipt) for receipt in receipts.of_step(tx, turn) if receipt.asked and not receipt.answer]


def _record(tx: Transaction, turn: TurnRow, receipt: ReceiptRow, given: Answer) -> None:
    receipt.answer, receipt.always = given.model_dump_json(include=set(Answer.model_fields)), given.always
    event = custom("approval_answered", turnId=turn.id, id=receipt.key, approved=given.approved, reason=given.reason)
    log.announce(tx, turn, event)
    if turn.status == "waiting":
        line.come_back(tx, turn)


def _check_agrees(receipt: ReceiptRow, given: Answer) -> None:
    if Answer.model_validate_json(receipt.answer or "").approved != given.approved:
        raise Conflict(f"Approval {receipt.key!r} was already {'denied' if given.approved else 'approved'}.")


def _approval(receipt: ReceiptRow) -> Approval:
    arguments = json.loads(receipt.arguments)
    return Approval(id=receipt.key, tool=receipt.tool, arguments=arguments, operator=receipt.approval == "operator")
