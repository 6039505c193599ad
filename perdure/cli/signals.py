"""SIGINT, SIGTERM and SIGHUP: the first asks a command to leave in good order, and the second makes it leave."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIG_IGN, SIGHUP, SIGINT, SIGTERM, getsignal

_ECHO = 0.02
"""Seconds in which a repeat is no second signal: `timeout` signals us and then our group. Any SIGHUP may come twice."""


class Signalled(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """Takes over the three signals for the running event loop."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._first_at = 0.0
        self._waiter: asyncio.Task[object] | None = None
        # Whoever ran us under `nohup` wants SIGHUP ignored.
        for number in (SIGINT, SIGTERM) if getsignal(SIGHUP) is SIG_IGN else (SIGINT, SIGTERM, SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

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
        if self._first == number and (number == SIGHUP or time.monotonic() < self._first_at + _ECHO):
            return
        if self._first:
            os._exit(128 + number)
        self._first, self._first_at = number, time.monotonic()
        if self._waiter:
            self._waiter.cancel()
