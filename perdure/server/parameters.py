"""What the routes have in common."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from perdure.client import Client
from perdure.store.paging import MAX_LIMIT


async def _client(request: Request) -> Client:
    client: Client = request.app.state.client
    return client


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
