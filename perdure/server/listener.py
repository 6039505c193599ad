"""Listening on a port for as long as a block runs."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from urllib.parse import quote

import uvicorn

from perdure.client import Client
from perdure.errors import SettingsError
from perdure.server.access import load_token
from perdure.server.app import create_app

GRACE = 3
"""Seconds that a leaving server gives to requests in flight, and to readers that have stopped reading."""
STALL = 60
"""Seconds after which a caller that takes nothing of its answer is dropped."""
_LOOKS = 12


@dataclass(frozen=True)
class Address:
    url: str
    token: str = field(repr=False)

    @property
    def console_url(self) -> str:
        """Already signed in. A browser sends a fragment to no server, so the token reaches no log."""
        return f"{self.url}/#token={quote(self.token, safe='')}"


@asynccontextmanager
async def serving(client: Client, host: str, port: int, *, api: bool = True) -> AsyncIterator[Address]:
    """Serve `client`. Port 0 is any free one. With `api=False`, serve only /healthz, /readyz and /metrics."""
    token, leaving = load_token(client.settings), asyncio.Event()
    app = create_app(client, token, leaving, api=api)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Longer than clients and proxies keep an idle connection, so that none reuses one as it closes.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2 * GRACE,
    )
    server = _Server(config)
    with _listen(host, port) as listening:
        name = f"[{host}]" if listening.family == socket.AF_INET6 else host
        address = Address(f"http://{name}:{listening.getsockname()[1]}", token)
        running = asyncio.create_task(server.serve([listening]))
        watching = asyncio.create_task(_drop_the_stalled(server))
        try:
            yield address
        finally:
            watching.cancel()
            server.should_exit = True
            leaving.set()
            await asyncio.wait([running], timeout=GRACE)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await running


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals belong to the program, which also has a worker to drain."""
        return nullcontext()


async def _drop_the_stalled(server: _Server) -> None:
    same_for = Counter[tuple[asyncio.Transport, int]]()
    while True:
        await asyncio.sleep(STALL / _LOOKS)
        unsent = [(each.transport, each.transport.get_write_buffer_size()) for each in server.server_state.connections]
        same_for = Counter({key: same_for[key] + 1 for key in unsent if key[1]})
        for (transport, _), looks in same_for.items():
            if looks > _LOOKS:
                transport.abort()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise SettingsError(f"Cannot listen on {host!r}, port {port}: {error}. Choose another host or port.") from None
    # Connections inherit this. Without it, a small write can wait 40 ms for the last one's acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
