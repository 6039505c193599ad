"""Each conversation's messages as they were last sent, so that a step reads only what is new."""

from typing import NamedTuple

from cachetools import LRUCache

from perdure.store import asks, attachments, blobs, transcript
from perdure.store.transaction import Transaction
from perdure.types.messages import Message
from perdure.types.payloads import ModelCall, ModelResult

MAX_CHARS = 64 * 1024 * 1024


class Context(NamedTuple):
    """A head names its whole history, so this is never stale: at worst a later head does not extend it."""

    head: str | None = None
    messages: tuple[Message, ...] = ()
    size: int = 0

    def extended(self, head: str | None, messages: list[Message]) -> "Context":
        return Context(head, (*self.messages, *messages), self.size + size(messages))


class Opened(NamedTuple):
    attempt: asks.Attempt
    context: Context
    new: list[Message]
    """What the request has after the context."""


def cache() -> LRUCache[str, Context]:
    return LRUCache(MAX_CHARS, lambda context: min(context.size + 1000, MAX_CHARS))


def open_attempt(tx: Transaction, turn_id: str, call: ModelCall, known: Context) -> ModelResult | Opened:
    attempt = asks.open_attempt(tx, turn_id, call)
    if isinstance(attempt, ModelResult):
        return attempt
    extends, messages = transcript.extension(tx, attempt.step.head, known.head)
    context = (known if extends else Context()).extended(attempt.step.head, messages)
    return Opened(attempt, context, [blobs.message(tx, each) for each in attempt.step.new])


def size(messages: list[Message]) -> int:
    """In characters, at four for each token of an attachment."""
    files = sum(file.tokens for file in attachments.of(messages))
    return sum(len(message.model_dump_json()) for message in messages) + 4 * files
