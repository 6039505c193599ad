"""What the model has seen of each file, so that a write never destroys anything else."""

import hashlib
from typing import Protocol, Self

from pydantic import BaseModel


class Seen(Protocol):
    """One conversation's record: a short text for each file, by its real path. Only the file tools read the text."""

    async def get(self, path: str) -> str | None: ...

    async def put(self, path: str, digest: str) -> None: ...


class SeenInMemory:
    """For a call that belongs to no conversation, as in a test."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    async def get(self, path: str) -> str | None:
        return self._digests.get(path)

    async def put(self, path: str, digest: str) -> None:
        self._digests[path] = digest


class Version(BaseModel, frozen=True):
    """A file's bytes at one moment, and the ranges of its lines that the model has yet to be shown."""

    digest: str
    unread: list[tuple[int, int]] = []

    @classmethod
    def of(cls, data: bytes, *, unread_lines: int = 0) -> Self:
        return cls(digest=hashlib.sha256(data).hexdigest()[:32], unread=[(1, unread_lines)] if unread_lines else [])

    @classmethod
    async def recall(cls, seen: Seen, path: str) -> Self | None:
        text = await seen.get(path)
        return cls.model_validate_json(text) if text else None

    async def remember(self, seen: Seen, path: str) -> None:
        await seen.put(path, self.model_dump_json(exclude_defaults=True))

    def after_reading(self, first: int, last: int) -> "Version":
        around = [(low, min(high, first - 1)) for low, high in self.unread]
        around += [(max(low, last + 1), high) for low, high in self.unread]
        return Version(digest=self.digest, unread=sorted((low, high) for low, high in around if low <= high))
