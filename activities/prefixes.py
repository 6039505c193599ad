"""Each turn's transcript as it was last sent, so that a step reads and encodes only what is new."""

from collections import OrderedDict
from typing import NamedTuple

from perdure.types.messages import Message

MAX_BYTES = 64 * 1024 * 1024


class Prefix(NamedTuple):
    head: str | None = None
    encoded: bytes = b""
    last: Message | None = None


class Prefixes:
    """A head names its whole history, so an entry is never stale: at worst the new head does not extend it."""

    def __init__(self) -> None:
        self._by_turn: OrderedDict[str, Prefix] = OrderedDict()
        self._bytes = 0

    def take(self, turn_id: str) -> Prefix:
        prefix = self._by_turn.pop(turn_id, Prefix())
        self._bytes -= len(prefix.encoded)
        return prefix

    def keep(self, turn_id: str, prefix: Prefix) -> None:
        self.take(turn_id)
        self._by_turn[turn_id] = prefix
        self._bytes += len(prefix.encoded)
        while self._bytes > MAX_BYTES:
            self.take(next(iter(self._by_turn)))
