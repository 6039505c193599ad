"""A command's life: its client, the worker that it may host on embedded Temporal, and its leaving.

The first signal asks a command to leave in good order, and the second makes it leave.
"""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
import select
import sys
import termios
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    contextmanager,
    redirect_stdout,
    suppress,
)
from signal import SIG_IGN, SIGHUP, SIGINT, SIGQUIT, SIGTERM, getsignal
from weakref import WeakSet

import perdure
from perdure import logs, unfinished
from perdure.cli import screen, trust
from perdure.errors import SettingsError, Unavailable
from perdure.settings import EMBEDDED, Settings

_Connection = AbstractAsyncContextManager["perdure.Client"]
_QUIET_DRAIN = 2
_hosts: WeakSet[perdure.Client] = WeakSet()

DETACH = SIGQUIT
"""What a terminal sends for Ctrl-\\."""
_ECHO = 0.02
"""Seconds in which a repeat is no second signal: `timeout` signals us and then our group. Any SIGHUP may come twice."""
_TERMINALS = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]


@asynccontextmanager
async def connect(mcp_servers: Mapping[str, object] | None = None) -> AsyncIterator[perdure.Client]:
    """A client with no worker, so it starts no model call and no tool. `mcp_servers` add to those of the settings."""
    from perdure.store import Store
    from perdure.worker import origins

    settings = _settings()
    if mcp_servers:
        settings = settings.model_copy(update={"mcp_servers": {**mcp_servers, **settings.mcp_servers}})
    async with perdure.Client(settings, terminal=True) as client:
        yield client
    origins.let_go(settings)
    if origins.has_secrets(settings):  # The command may have ended their turn, and there may be no worker to see it.
        with suppress(Unavailable):
            async with aclosing(Store(settings)) as store:
                await store.open()
                await origins.prune(settings, store)


@asynccontextmanager
async def working(*, model: str | None = None, turns_model: str | None = None) -> AsyncIterator[perdure.Client]:
    """A client that hosts a worker, unless the work is for other workers.

    `model` is the user's flag, and `turns_model` is what a turn that is under way already asks.
    """
    settings = _settings()
    if settings.has_cluster or await _has_better_worker(settings):
        async with perdure.Client(settings, terminal=True) as client, _handing_over(client, model):
            yield client
        return
    model = model or _adopted(settings, turns_model)
    host = perdure.Client(trust.settings(model=model), worker=True, terminal=True)
    _hosts.add(host)
    async with AsyncExitStack() as after_drain, host, noted(host):
        if host.picked_up:
            shown = ", ".join(host.picked_up[:5]) + ", …" * (len(host.picked_up) > 5)
            screen.note(f"Picking up {screen.count(len(host.picked_up), 'turn')} under way: {shown}")
        try:
            with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):  # a pipe gets the result alone
                async with _handing_over(host, model):
                    yield host
        finally:
            why = "Letting this worker's calls finish. Ctrl-C twice leaves at once."
            after_drain.callback(asyncio.get_running_loop().call_later(_QUIET_DRAIN, screen.note, why).cancel)


@asynccontextmanager
async def leaving_work(model: str | None) -> AsyncIterator[perdure.Client]:
    """A client with no worker, for a command that leaves work to the background worker or to a service."""
    async with connect() as client:
        await client.ensure_worker(model=model)  # first, so that one which cannot start leaves no work behind
        yield client
        is_ours = await client.ensure_worker(model=model)  # again, since an idle one may have left meanwhile
    if (is_ours or not client.settings.has_cluster) and not unfinished.service_file().exists():
        screen.note(f"After a reboot this waits for you, unless you have run: {screen.command('service install')}")


@asynccontextmanager
async def noted(host: perdure.Client) -> AsyncIterator[None]:
    """Keep the home on the list of those with unfinished work, unless it turns out to have none."""
    (note := unfinished.Note(host.settings)).keep()
    try:
        yield
    finally:
        with suppress(Unavailable):
            if not await host.has_work():
                note.drop()
        note.release()


@asynccontextmanager
async def _handing_over(client: perdure.Client, model: str | None) -> AsyncIterator[None]:
    """Start a background worker for the unfinished turns, if the block is left by a hang-up or the detach key."""
    signal = None
    try:
        yield
    except Signalled as signalled:
        signal = signalled.number
        raise
    finally:
        # A prompt may learn that the terminal is closed before the signal comes.
        hands_over = _let_go_of_the_terminal() or signal in (SIGHUP, DETACH)
        if hands_over and await client.has_work() and await client.ensure_worker(model=model):
            screen.note("A background worker carries on, and leaves once no turn is unfinished.")


def check_sandbox() -> None:
    """Fail early if the sandbox cannot start. On a cluster commands may run elsewhere, so the worker checks."""
    from perdure.tools.shell.sandbox import find_bubblewrap

    if not (settings := _settings()).has_cluster:
        find_bubblewrap(settings.bwrap_binary)


def check_isolation() -> None:
    """Say so if a private copy cannot take the workspace's place for the job's processes."""
    from perdure.tools.shell.sandbox import can_mount

    if not ((settings := _settings()).has_cluster or can_mount(settings)):
        screen.note(
            "Without bubblewrap, the copy is at a path of its own, and has none of your Python environments. "
            "An absolute path, or an editable install from elsewhere, still means your files. `setup` can prepare it.",
            "yellow",
        )


async def has_worker(client: perdure.Client) -> bool:
    """Whether a worker runs. Our own counts even when a busy machine makes it late to report."""
    return client in _hosts or bool((await client.status()).workers)


async def _revive(client: perdure.Client, turn_id: str) -> bool:
    """Start the background worker for a turn that a terminal with this home began. False for any other turn.

    A cluster's own workers may be away for a deploy, so there it starts only in the place of one that has died.
    """
    from perdure.worker import origins

    if client.settings.has_cluster and str(client.settings.home) not in (each.home for each in unfinished.waiting()):
        return False
    if is_ours := origins.is_here(client.settings, (await client.request_of(turn_id)).origin):
        await client.ensure_worker(model=await client.model_of(turn_id))
        screen.note("A background worker carries on.")
    return is_ours


async def warn_if_no_worker(client: perdure.Client, turn_id: str) -> bool:
    """Start the background worker for a turn that has none, if that can be done. Say whether there still is none."""
    if missing := not (await has_worker(client) or await _revive(client, turn_id)):
        say_no_worker(client, turn_id)
    return missing


def say_no_worker(client: perdure.Client, turn_id: str) -> None:
    screen.note("No worker is running, so nothing goes on until one starts.", "yellow")
    attach = "follow the turn" if client.settings.has_cluster else "run the turn here"
    screen.offer({attach: screen.command("turns attach", turn_id), "start a worker": screen.command("serve")})


def _settings() -> Settings:
    settings = trust.settings()
    logs.configure(settings, logging.WARNING)
    return settings


async def _has_better_worker(settings: Settings) -> bool:
    """Whether a worker with a real model runs, from which ours, with the embedded one, would take turns."""
    from perdure.embedded import Parts

    parts = Parts(settings)
    if "model" in settings.model_fields_set or not parts.in_use():
        return False
    if any(name.startswith("ollama") for name in parts.running()):
        return False
    async with perdure.Client(settings) as client:
        return bool((await client.status()).workers)


def _adopted(settings: Settings, turns_model: str | None) -> str | None:
    """Choose the model of a turn under way, if none is set.

    With no URL it would mean OpenAI, which is no safe guess.
    """
    if "model" in settings.model_fields_set:
        return None
    if turns_model not in (None, EMBEDDED) and not settings.base_url:
        raise SettingsError(
            f"The turn asks the model {turns_model!r}, and none is set here. "
            "Set PERDURE_MODEL, with the PERDURE_BASE_URL and PERDURE_API_KEY that the turn was started with."
        )
    return turns_model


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
        """Let a signal raise `Signalled` in this block. It does so nowhere else, so it cannot cut a drain short."""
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

    @asynccontextmanager
    async def opening(self, client: _Connection) -> AsyncIterator[perdure.Client]:
        """Open a client, which a signal may interrupt, and close it, which none does."""
        async with AsyncExitStack() as stack:
            with self.interruptible():
                opened = await stack.enter_async_context(client)
            yield opened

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


def _let_go_of_the_terminal() -> list[int]:
    """Point the output of a closed terminal at /dev/null, where writing cannot raise. Give what was closed."""
    closed = [descriptor for descriptor in _TERMINALS if not os.isatty(descriptor)]
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for descriptor in set(closed) - {0}:
            os.dup2(nowhere.fileno(), descriptor)
    return closed


@contextmanager
def ctrl_d_as_a_key() -> Iterator[None]:
    """Make Ctrl-D a plain key. Between prompts the terminal is in line mode, where it keeps that for itself.

    Raises `EOFError` if the terminal has taken one already.
    """
    keyboard = sys.stdin.fileno()
    if select.select([keyboard], [], [], 0)[0] and not any(fcntl.ioctl(keyboard, termios.FIONREAD, bytes(4))):
        raise EOFError
    before, during = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
    during[-1][termios.VEOF] = bytes([os.fpathconf(keyboard, "PC_VDISABLE")])
    termios.tcsetattr(keyboard, termios.TCSANOW, during)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(keyboard, termios.TCSANOW, before)
