"""The first signal asks a command to leave in good order, and the second makes it leave."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIG_IGN, SIGHUP, SIGINT, SIGQUIT, SIGTERM, getsignal

DETACH = SIGQUIT
"""What a terminal sends for Ctrl-\\."""
_ECHO = 0.02
"""Seconds in which a repeat is no second signal: `timeout` signals us and then our group. Any SIGHUP may come twice."""
_TERMINALS = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]


class Signalled(Exception):
    def __init__(self, number: int) -> None:
        self.number = number

    @property
    def exit_code(self) -> int:
        return 0 if self.number == DETACH else 128 + self.number


class Signals:
    """Takes over SIGINT, SIGTERM and SIGHUP for the running event loop, and the key that `detaches`."""

    def __init__(self, *, detaches: bool = False) -> None:
        self._first: int | None = None
        self._first_at = 0.0
        self._waiter: asyncio.Task[object] | None = None
        # Whoever ran us under `nohup` wants SIGHUP ignored.
        for number in (SIGINT, SIGTERM) if getsignal(SIGHUP) is SIG_IGN else (SIGINT, SIGTERM, SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)
        if detaches:
            asyncio.get_running_loop().add_signal_handler(DETACH, self._receive, DETACH)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal raises `Signalled` here and nowhere else, so that it cannot cut a drain short."""
        if self._first:
            raise Signalled(self._first)
        self._waiter = task = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if not (self._first and task):
                raise
            task.uncancel()
            raise Signalled(self._first) from None
        finally:
            self._waiter = None

    def _receive(self, number: int) -> None:
        if number == SIGHUP:
            _let_go_of_the_terminal()
        is_echo = self._first == number and time.monotonic() < self._first_at + _ECHO
        if self._first and (is_echo or number in (SIGHUP, DETACH)):
            return
        if self._first:
            os._exit(128 + number)
        self._first, self._first_at = number, time.monotonic()
        if self._waiter:
            self._waiter.cancel()


def has_hung_up() -> bool:
    """Whether the terminal has been closed. A prompt may learn of that before the signal comes."""
    return bool(_let_go_of_the_terminal())


def _let_go_of_the_terminal() -> list[int]:
    """Writing to a closed terminal raises, and would cut the leaving short."""
    closed = [descriptor for descriptor in _TERMINALS if not os.isatty(descriptor)]
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for descriptor in set(closed) - {0}:
            os.dup2(nowhere.fileno(), descriptor)
    return closed
