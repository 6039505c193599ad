"""Blocking work that can neither starve other work nor keep the process from leaving."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")


async def in_thread(function: Callable[[], _T]) -> _T:
    """Like `asyncio.to_thread`, whose pool is bounded and is joined at exit, but in a daemon thread of its own."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    outcome: Future[_T] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # The loop closed meanwhile.
            loop.call_soon_threadsafe(done.set)

    threading.Thread(target=contextvars.copy_context().run, args=[work], name="perdure-tool", daemon=True).start()
    await done.wait()
    return outcome.result()
