"""The application. A request passes CORS, then the token, then the limits on its body, and then reaches its route."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

from perdure.client import Client
from perdure.server import agui, changes, chat, console, conversations, files, health, problems, tenants, turns
from perdure.server.access import BEARER, RequireToken
from perdure.server.limits import LimitRequests


def create_app(client: Client, token: str, leaving: asyncio.Event, *, api: bool) -> FastAPI:
    app = _documented() if api else FastAPI(openapi_url=None)
    app.router.redirect_slashes = False
    app.state.token, app.state.leaving = token, leaving
    problems.handle_all(app)

    routers = (
        [
            turns.router,
            files.router,
            changes.router,
            conversations.router,
            tenants.router,
            agui.router,
            chat.router,
            health.status,
        ]
        if api
        else []
    )
    for router in (*routers, health.metrics):
        app.include_router(router, dependencies=[BEARER], responses=problems.DOCUMENTED)
    app.include_router(health.probes, responses=problems.DOCUMENTED)
    if api:
        console.mount(app)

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
    """The OpenAPI page is given the token, so its scripts come from this server and not from a CDN."""
    return FastAPIOffline(
        title="perdure",
        version=version("perdure"),
        description="Press **Authorize** and give the token: `PERDURE_TOKEN`, or the file `token` in perdure's home.",
        static_url="/docs/static",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
    )
