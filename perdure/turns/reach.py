"""What an end user's token reaches, and what it may do there. The store already hides every other tenant's records."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.errors import Forbidden, InvalidRequest
from perdure.store import conversations, lists, turns
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.tools.base import traits_of
from perdure.tools.permissions import has_free_shell
from perdure.types.payloads import Plan
from perdure.types.requests import TurnRequest
from perdure.types.waits import OpenWait, Resolution

_MAY_CHOOSE = {
    *("message", "attachments", "client_tools", "agent", "tools", "origin"),
    *("turn_id", "conversation_id", "conversation_key", "source", "ephemeral"),
}
logger = logging.getLogger(__name__)


def check_turn(tx: Transaction, id: str) -> None:
    if not (tx.may_see(id) and lists.is_in_reach(tx, id)):
        raise turns.missing(tx, id)


def check_conversation(tx: Transaction, id: str) -> None:
    if not (tx.may_see(id) and conversations.is_in_reach(tx, id)):
        raise conversations.missing(tx, id)


def fixed(tx: Transaction, request: TurnRequest) -> TurnRequest:
    """Return the request with what the caller's token fixes, or refuse a choice that is not theirs."""
    if (user := tx.reach.user) is None:
        return request
    if chosen := request.model_dump(exclude_defaults=True, exclude=_MAY_CHOOSE):
        raise Forbidden(f"An end user's token may not choose `{min(chosen)}`. Leave it out.")
    if ungranted := set(request.tools or ()) - set(user.tools):
        raise Forbidden(f"This token may not choose the tool {min(ungranted)[:100]!r}.")
    conversation = conversations.find(tx, tx.reach.stored(request.conversation_id)) if request.conversation_id else None
    if conversation and not conversations.is_in_reach(tx, conversation.id):
        raise Forbidden(f"Conversation {tx.quoted(conversation.id)} is not this token's. Choose another id.")
    agent = request.agent or (conversation and conversation.agent) or next(iter(user.agents), None)
    if agent is not None and agent not in user.agents:
        raise Forbidden(f"This token may not use the agent {agent[:100]!r}.")
    tools = user.tools if agent is None and request.tools is None else request.tools
    return request.model_copy(update={"agent": agent, "tools": tools, "metadata": user.metadata, "for_end_user": True})


@contextmanager
def hiding_the_deployment(tx: Transaction) -> Iterator[None]:
    """Keep from an end user why a request cannot be planned: the reason lists agents, tools, models or settings."""
    try:
        yield
    except InvalidRequest as error:
        if tx.reach.user is None:
            raise
        logger.warning("An end user's request was refused. %s", error)
        raise InvalidRequest("This service is not set up to run that request.", for_operator=str(error)) from None


def request_of(tx: Transaction, turn_id: str) -> TurnRequest:
    """Read a turn's request. An operator may have made it, so an end user gets only what they could have chosen."""
    request = turns.request(tx, turn_id)
    if tx.reach.user is None:
        return request
    return TurnRequest.model_construct(**{name: value for name, value in request if name in {*_MAY_CHOOSE, "metadata"}})


def check_steering(tx: Transaction, turn: TurnRow) -> None:
    """A message is acted on with its turn's tools, even if it becomes the next turn."""
    if (user := tx.reach.user) is None:
        return
    name, plan, asked = tx.quoted(turn.id), turns.plan(tx, turn), turns.request(tx, turn.id).tools
    if plan and has_free_shell(plan):
        raise Forbidden(f"Turn {name} runs commands outside the sandbox, so an end user may not steer it.")
    tools = set(plan.tools) - set(plan.declared) if plan else asked
    if turn.agent is None and (tools is None or set(tools) - set(user.tools)):
        raise Forbidden(f"Turn {name} has tools that this token was not granted. Start a new turn in its conversation.")


def signed(tx: Transaction, turn: TurnRow, wait: OpenWait | None, given: Resolution) -> Resolution:
    """Return the answer to an approval with the end user who gives it, or refuse one that is not theirs to give."""
    if (user := tx.reach.user) is None:
        return given
    if given.arguments or given.by:
        raise Forbidden("An end user's token may not choose `arguments` or `by`. Leave them out.")
    if wait and not _is_the_users(wait, turns.plan(tx, turn)):
        raise Forbidden("Only an operator can answer this approval.")
    return given.model_copy(update={"user": f"end user {json.dumps(user.metadata, ensure_ascii=False)}"})


def _is_the_users(wait: OpenWait, plan: Plan | None) -> bool:
    """The operator may have started the turn, which then asks about any command."""
    if (call := wait.call) is None or call.approval == "operator" or call.concern:
        return False
    return not traits_of(call.tool).command or bool(plan and plan.sandbox)
