"""The bearer token: where it comes from, and who needs it."""

import os
import re
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import jwt
from fastapi import Depends, HTTPException
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.client import Client
from perdure.errors import InvalidRequest, SettingsError
from perdure.server import tokens
from perdure.server.problems import problem
from perdure.settings import Settings, read_text
from perdure.tenancy import Confined

OPEN = re.compile(r"/(healthz|readyz|openapi\.json|docs|docs/static/.*|console/.*)?")
"""Probes and static files. Every other path needs the token, whether or not it has a route."""

BEARER = Depends(HTTPBearer(auto_error=False))
"""Only tells the OpenAPI page. FastAPI reads a body before it runs dependencies, so `RequireToken` does the check."""

_CHALLENGE = {"WWW-Authenticate": "Bearer"}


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
    """Gives each route a client that reaches no further than its caller may."""

    app: ASGIApp
    client: Client
    main_tokens: Sequence[str] = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_open = OPEN.fullmatch(scope["path"])
            scope.setdefault("state", {})["client"] = self.client if is_open else self._client(Headers(scope=scope))
        except HTTPException as refusal:
            await problem(scope, refusal.status_code, refusal.detail, refusal.headers)(scope, receive, send)
            return
        await self.app(scope, receive, send)

    def _client(self, headers: Headers) -> Client:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given, named = given.strip() if scheme.lower() == "bearer" else "", headers.get("perdure-tenant")
        try:
            if any(secrets.compare_digest(given.encode(), each.encode()) for each in self.main_tokens):
                return self.client if named is None else self.client.tenant(named)
            signed = tokens.read(given, self.main_tokens)
        except InvalidRequest as error:
            raise HTTPException(422, f"Perdure-Tenant: {str(error).removeprefix('tenant: ')}") from None
        except jwt.ExpiredSignatureError:
            raise HTTPException(401, "The token has expired. Ask your service for a new one.", _CHALLENGE) from None
        if signed is None:
            advice = "Send `Authorization: Bearer TOKEN`, with PERDURE_TOKEN or the file `token` in perdure's home."
            raise HTTPException(401, f"The token is missing or wrong. {advice}", _CHALLENGE)
        if named not in (None, signed[0]):
            raise HTTPException(403, "This token is for another tenant. Leave out the header `Perdure-Tenant`.")
        return Confined(self.client, *signed)
