"""What the routes have in common."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from perdure.client import Client
from perdure.store.paging import MAX_LIMIT
from perdure.tenancy import Confined

SLASH = "\x1f"
"""Stands for the `%2F` in an id while its route is matched. No id has a control character."""


async def _client(request: Request) -> Client:
    """It runs before the route's own parameters are read."""
    request.path_params.update({name: value.replace(SLASH, "/") for name, value in request.path_params.items()})
    client: Client = request.state.client
    return client


def is_end_user(client: Client) -> bool:
    return isinstance(client, Confined) and client.user is not None


Perdure = Annotated[Client, Depends(_client)]


class Strict(BaseModel):
    """A misspelt field is an error, and not a filter or a limit that silently does nothing."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Paging(Strict):
    limit: Annotated[int, Field(ge=1, le=MAX_LIMIT)] = 50
    after: str | None = None
    """The `next` of the page before."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, query: dict[str, object]) -> dict[str, object]:
        """`?status=` is no filter, as when a form's field is left empty."""
        return {name: value for name, value in query.items() if value not in ("", [""])}
