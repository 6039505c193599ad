"""Turning what is wrong with a caller's arguments into perdure's own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter, ValidationError

from perdure.errors import InvalidRequest, TooLarge, explain
from perdure.types.turns import (
    TOO_LARGE,
    Id,
)

_ID = TypeAdapter[str](Id)


def checked_id(name: str, value: str | None) -> str | None:
    with checking(f"{name}: "):
        return None if value is None else _ID.validate_python(value)


@contextmanager
def checking(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = f"{prefix}{explain(error)}."
        raise (TooLarge if TOO_LARGE in problem else InvalidRequest)(problem) from None
