"""The HTTP service: listening on a port, and the application. Each route is a thin call on `perdure.Client`.

A request passes CORS, then the token, then the limits on its body, and then reaches its route.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.types import Scope

from perdure.client import Client
from perdure.errors import SettingsError
from perdure.server import access, agui, batches, chat, health, responses, routes, schedules
from perdure.server.access import BEARER, RequireToken, load_token
from perdure.server.requests import LimitRequests

GRACE = 3
"""Seconds that a leaving server gives to requests in flight, and to readers that have stopped reading."""
STALL = 60
"""Seconds after which a caller that takes nothing of its answer is dropped."""
_LOOKS = 12

_API = (
    *(routes.turns, routes.files, batches.batches, schedules.schedules, routes.changes, routes.conversations),
    *(access.router, agui.router, chat.router, health.status),
)
_CONSOLE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_CONSOLE_HEADERS = {
    "Content-Security-Policy": _CONSOLE_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or a browser would mix old modules with new ones after an upgrade
}


@dataclass(frozen=True)
class Address:
    url: str
    token: str = field(repr=False)

    @property
    def console_url(self) -> str:
        """A link that signs in to the console. A browser sends a fragment to no server, so no log gets the token."""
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
        """Leave signals to the program, which also has a worker to drain."""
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


def create_app(client: Client, token: str, leaving: asyncio.Event, *, api: bool) -> FastAPI:
    app = _documented() if api else FastAPI(openapi_url=None)
    app.router.redirect_slashes = False
    app.state.token, app.state.leaving = token, leaving
    responses.handle_all(app)

    for router in (*(_API if api else ()), health.metrics):
        app.include_router(router, dependencies=[BEARER], responses=responses.DOCUMENTED)
    for router in (health.probes, *((routes.callbacks, schedules.triggers) if api else ())):
        app.include_router(router, responses=responses.DOCUMENTED)
    if api:
        for name, trigger in client.settings.triggers.items():
            trigger.check_secret(name)
        _mount_console(app)

    app.add_middleware(LimitRequests)
    app.add_middleware(RequireToken, client=client, main_tokens=[token, *client.settings.other_tokens])
    if origins := client.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Turn-Id"],
        )
    return app


def _documented() -> FastAPI:
    """Make an app with an OpenAPI page. That is given the token, so its scripts come from here and not from a CDN."""
    return FastAPIOffline(
        title="perdure",
        version=version("perdure"),
        description="Press **Authorize** and give the token: `PERDURE_TOKEN`, or the file `token` in perdure's home.",
        static_url="/docs/static",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
    )


def _mount_console(app: FastAPI) -> None:
    files = _ConsoleFiles(directory=Path(__file__).parents[1] / "console")
    app.mount("/console", files)

    @app.get("/", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)


class _ConsoleFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_CONSOLE_HEADERS)
        return response
