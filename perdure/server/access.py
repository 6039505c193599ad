"""The bearer token: where it comes from, and who needs it."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import Depends
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.errors import SettingsError
from perdure.server.problems import problem
from perdure.settings import Settings, read_text

OPEN = re.compile(r"/(healthz|readyz|openapi\.json|docs|docs/static/.*|console/.*)?")
"""Probes and static files. Every other path needs the token, whether or not it has a route."""

BEARER = Depends(HTTPBearer(auto_error=False))
"""Only tells the OpenAPI page. FastAPI reads a body before it runs dependencies, so `RequireToken` does the check."""


def load_token(settings: Settings) -> str:
    if settings.token:
        return settings.token
    path = settings.home / "token"
    if not path.exists():
        # The draft has mode 0600. A link appears whole or not at all, so servers that start together agree.
        with tempfile.NamedTemporaryFile("w", dir=settings.home) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    token = read_text(path).strip()
    if not re.fullmatch("[ -~]+", token):
        raise SettingsError(f"{path} must hold one line of printable ASCII. Delete it, and a new token is made.")
    return token


@dataclass
class RequireToken:
    app: ASGIApp
    token: str = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), self.token.encode())
        if has_token or OPEN.fullmatch(scope["path"]):
            await self.app(scope, receive, send)
            return
        advice = "Send `Authorization: Bearer TOKEN`, with PERDURE_TOKEN or the file `token` in perdure's home."
        refusal = problem(scope, 401, f"The token is missing or wrong. {advice}", {"WWW-Authenticate": "Bearer"})
        await refusal(scope, receive, send)
