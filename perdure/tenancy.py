"""The one place where a tenant's reach, and an end user's, is decided.

A confined client stands in front of an ordinary one, for each of its public methods. It puts the tenant before every id
that goes in and takes it off every id that comes out. Behind it, the store refuses any id that is not the tenant's.
"""

import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, JsonValue

from perdure.client import Client
from perdure.errors import Forbidden, NotCompleted, NotFound, PerdureError
from perdure.store import conversations
from perdure.tools import Agent
from perdure.types.agents import AgentName, Offers
from perdure.types.events import Event
from perdure.types.tenants import within
from perdure.types.turns import Turn, TurnRequest

_LOOKED_UP = ("turn_id", "conversation_id")
_CREATES = ("start", "run")
"""Their ids may name something new, so the store adds the tenant once they are checked."""
_IDS = {
    "id",
    "turn_id",
    "conversation_id",
    "parent_id",
    "retry_of",
    "followed_by",
    "continued_in",
    "thread_id",
    "run_id",
}

_THE_OPERATORS = ("ensure_worker", "has_work")
"""They are about the whole task queue."""

_END_USERS_MAY: dict[str, set[str] | None] = {
    **dict.fromkeys(("turn", "turns", "result", "events", "request_of", "conversation", "conversations", "attachment")),
    **dict.fromkeys(("offers", "check", "send", "stop", "answer")),
    "approve": {"turn_id", "approval_id", "always"},
    "deny": {"turn_id", "approval_id", "reason", "always"},
    "start": {
        *("message", "attachments", "history", "client_tools", "agent"),
        *("turn_id", "conversation_id", "conversation_key", "source", "ephemeral"),
    },
}
"""The methods, each with the arguments that may be given, or None for all."""


class EndUser(BaseModel, frozen=True):
    """What a token for an end user fixes."""

    metadata: dict[str, JsonValue] = {}
    agents: Annotated[list[AgentName], Field(max_length=32)] = []
    """The first is the default. With none, the user has only the default agent."""


class Confined(Client):
    def __init__(self, client: Client, name: str, user: EndUser | None = None) -> None:
        self.settings, self.picked_up = client.settings, []
        self.name, self.user = name, user
        self._client = client

    async def __aenter__(self) -> Self:
        """It shares the connections of the client that it came from."""
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def tenant(self, name: str) -> Client:
        if name != self.name:
            raise NotFound(f"There is no tenant {name[:100]!r}.")
        return self

    async def _enter(self, method: str, given: dict[str, Any]) -> Callable[[], Any]:
        """The inner client's method, with the arguments that it is to get."""
        if method in _THE_OPERATORS:
            raise Forbidden(f"A tenant may not use `{method}`. Call it on the client that the tenant came from.")
        inner = copy.copy(self._client)
        inner._store = inner._store.confined(self.name, by_end_user=self.user is not None)
        if self.user:
            _check_allowed(method, given)
            if method == "start":
                given |= await self._users_choices(inner, self.user, given)
        for name in _LOOKED_UP if method not in _CREATES else ():
            if isinstance(given.get(name), str):
                given[name] = within(self.name, given[name])
        if self.user and method == "send":
            _check_steerable(self.user, await inner.request_of(given["turn_id"]))
        return functools.partial(getattr(inner, method), **given)

    async def _users_choices(self, inner: Client, user: EndUser, given: dict[str, Any]) -> dict[str, Any]:
        agent, conversation_id = given.get("agent"), given.get("conversation_id")
        if agent is None and isinstance(conversation_id, str):
            agent = await inner._store.read(conversations.agent_of, within(self.name, conversation_id))
        name = agent.name if isinstance(agent, Agent) else agent or next(iter(user.agents), None)
        if name is not None and name not in user.agents:
            raise Forbidden(f"This token may not use the agent {str(name)[:100]!r}.")
        return {"agent": name, "metadata": user.metadata, "for_end_user": True}

    def _leave(self, value: Any) -> Any:
        """`value` as the tenant knows it."""
        if isinstance(value, list):
            return [self._leave(each) for each in value]
        if not isinstance(value, BaseModel):
            return value
        changes = {name: self._local(each) if name in _IDS else self._leave(each) for name, each in value}
        if isinstance(value, Event) and value.value and "turnId" in value.value:
            changes["value"] = value.value | {"turnId": self._local(value.value["turnId"])}
        if isinstance(value, Turn) and self.user:
            changes |= {"temporal_ui_url": None, "workspace": None}
        if isinstance(value, Offers) and self.user:
            agents = {name: each for name, each in value.agents.items() if name in self.user.agents}
            changes = {"agents": agents, "tools": [], "models": []}
        return value.model_copy(update=changes)

    def _local(self, id: Any) -> Any:
        return id.removeprefix(f"{self.name}/") if isinstance(id, str) else id

    @contextmanager
    def _local_errors(self) -> Iterator[None]:
        try:
            yield
        except PerdureError as error:
            error.args = (str(error).replace(f"'{self.name}/", "'"),)
            if isinstance(error, NotCompleted):
                error.turn = self._leave(error.turn)
            raise


def _check_allowed(method: str, given: dict[str, Any]) -> None:
    if method not in _END_USERS_MAY:
        raise Forbidden(f"An end user's token may not use `{method}`.")
    if (allowed := _END_USERS_MAY[method]) is not None:
        chosen = (name for name, value in given.items() if value is not None and (name, value) not in _ASKS_FOR_NOTHING)
        if refused := [name for name in chosen if name not in allowed]:
            raise Forbidden(f"An end user's token may not choose `{refused[0]}`. Leave it out.")


def _check_steerable(user: EndUser, asked: TurnRequest) -> None:
    """A message is acted on by its turn's agent and with its turn's metadata, even if it becomes the next turn."""
    if (asked.agent or user.agents) and asked.agent not in user.agents:
        raise Forbidden(f"This token may not use the agent {asked.agent or 'default'!r}, which that turn has.")
    if any(asked.metadata.get(name, value) != value for name, value in user.metadata.items()):
        raise Forbidden("That turn's metadata contradicts this token's. Start a new turn in its conversation.")


_ASKS_FOR_NOTHING = [("metadata", {}), ("for_end_user", False), ("isolated", False), ("tools", [])]


def _confine(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    def named(self: Confined, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = signature.bind(self, *args, **kwargs).arguments
        rest = [each.name for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD]
        given = {name: value for name, value in bound.items() if name not in ("self", *rest)}
        return given | {name: value for each in rest for name, value in bound.get(each, {}).items()}

    async def call(self: Confined, /, *args: Any, **kwargs: Any) -> Any:
        with self._local_errors():
            value = await (await self._enter(name, named(self, args, kwargs)))()
        return value if name == "run" else self._leave(value)  # which is the caller's own type

    async def stream(self: Confined, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        with self._local_errors():
            async with aclosing((await self._enter(name, named(self, args, kwargs)))()) as items:
                async for item in items:
                    yield self._leave(item)

    return functools.wraps(method)(stream if inspect.isasyncgenfunction(method) else call)


for _name, _method in inspect.getmembers(Client, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(Confined):
        setattr(Confined, _name, _confine(_name, _method))
