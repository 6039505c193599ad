"""Who calls: the bearer token, end users' signed tokens, and the routes for tokens, usage and tenants."""

import functools
import hashlib
import os
import re
import secrets
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Annotated, Literal, Self

import jwt
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field, JsonValue, model_validator
from pydantic.json_schema import SkipJsonSchema
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.client import Client
from perdure.errors import InvalidRequest, SettingsError, Unavailable
from perdure.server.requests import Perdure, Strict, is_end_user
from perdure.server.responses import problem
from perdure.settings import Settings, read_text
from perdure.tools.base import BUILT_IN, Traits
from perdure.types.agents import Offers
from perdure.types.messages import Given
from perdure.types.requests import json_within
from perdure.types.tenants import DailyUsage, EndUser, TenantName, as_csv

OPEN = re.compile(r"/(healthz|readyz|openapi\.json|docs|docs/static/.*|console/.*|v1/(callbacks|triggers)/[^/]*)?")
"""Probes, static files, callbacks, whose path is their credential, and signed events. Any other path needs a token."""

BEARER = Depends(HTTPBearer(auto_error=False))
"""Only tells the OpenAPI page. FastAPI reads a body before it runs dependencies, so `RequireToken` does the check."""

_CHALLENGE = {"WWW-Authenticate": "Bearer"}

_AUDIENCE = "perdure"

router = APIRouter(prefix="/v1", tags=["tenants"])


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
            client = self.client if is_open else self._client(Headers(scope=scope))
            scope.setdefault("state", {})["client"] = client
            if not await client.is_granted():
                raise HTTPException(401, "The token has been revoked. Ask your service for a new one.", _CHALLENGE)
        except Unavailable:
            respond: ASGIApp = problem(scope, 503, "The store is away. Try again.")
        except HTTPException as refusal:
            respond = problem(scope, refusal.status_code, refusal.detail, refusal.headers)
        else:
            respond = self.app
        await respond(scope, receive, send)

    def _client(self, headers: Headers) -> Client:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        given, named = given.strip() if scheme.lower() == "bearer" else "", headers.get("perdure-tenant")
        try:
            if any(secrets.compare_digest(given.encode(), each.encode()) for each in self.main_tokens):
                return self.client if named is None else self.client.tenant(named)
            signed = _verify(given, self.main_tokens)
        except InvalidRequest as error:
            raise HTTPException(422, f"Perdure-Tenant: {str(error).removeprefix('tenant: ')}") from None
        except jwt.ExpiredSignatureError:
            raise HTTPException(401, "The token has expired. Ask your service for a new one.", _CHALLENGE) from None
        if signed is None:
            advice = "Send `Authorization: Bearer TOKEN`, with PERDURE_TOKEN or the file `token` in perdure's home."
            raise HTTPException(401, f"The token is missing or wrong. {advice}", _CHALLENGE)
        if named not in (None, signed[0]):
            raise HTTPException(403, "This token is for another tenant. Leave out the header `Perdure-Tenant`.")
        return self.client.tenant(signed[0], user=signed[1])


class TokenRequest(EndUser, Given, frozen=True):
    tenant: TenantName
    expires_in: Annotated[float, Field(gt=0, le=86_400)] = 3600
    """Seconds."""
    # It is small, since a token travels in a header.
    metadata: Annotated[dict[str, JsonValue], json_within(2, "; pass an id instead of the data")] = Field(default={})
    """Of each turn that the token starts. Its holder can read it, and reaches only what has it."""
    token_id: SkipJsonSchema[None] = None

    @model_validator(mode="after")
    def _tools_are_the_default_agents(self) -> Self:
        if self.tools and self.agents:
            raise ValueError("`tools` is for the default agent, which a token with `agents` does not have")
        return self


class Token(BaseModel):
    id: str
    token: str
    expires_at: datetime


def _sign(main_token: str, request: TokenRequest, id: str, expires: int) -> Token:
    claims = {"aud": _AUDIENCE, "sub": request.tenant, "exp": expires, "jti": id}
    token = jwt.encode(claims | request.model_dump(include={"metadata", "agents", "tools"}), _key(main_token), "HS256")
    return Token(id=id, token=token, expires_at=datetime.fromtimestamp(expires, UTC))


def _verify(token: str, main_tokens: Sequence[str]) -> tuple[str, EndUser] | None:
    """The tenant and the user, if one of these signed it. Raises `jwt.ExpiredSignatureError`."""
    for main_token in main_tokens if token.count(".") == 2 else ():
        try:
            claims = jwt.decode(
                token, _key(main_token), ["HS256"], {"require": ["exp", "sub", "jti"]}, audience=_AUDIENCE
            )
        except jwt.ExpiredSignatureError:
            raise
        except jwt.InvalidTokenError:
            continue
        return claims["sub"], EndUser.model_validate(claims | {"token_id": claims["jti"]})
    return None


@functools.cache
def _key(main_token: str) -> bytes:
    """Derive the signing key. It is slow, since a signed token's holder could try guesses at the main token."""
    return hashlib.scrypt(main_token.encode(), salt=b"perdure end-user tokens", n=2**14, r=8, p=1, dklen=32)


class Period(Strict):
    since: date | None = None
    until: date | None = None
    """Both are days by UTC, and are included."""
    format: Literal["json", "csv"] = "json"


class UsageReport(BaseModel):
    items: list[DailyUsage]


class Caller(BaseModel):
    tenant: str | None
    end_user: bool
    offers: Offers | None
    """Null while no worker is up."""
    traits: dict[str, Traits] = {name: each.traits for name, each in BUILT_IN.items()}
    """Which arguments of each built-in tool hold its path, its command and its change, for a page to show."""


@router.get("/me")
async def describe_caller(client: Perdure) -> Caller:
    """Whom this token speaks for, and the agents, tools and models that it may choose."""
    return Caller(tenant=client.reach.tenant, end_user=is_end_user(client), offers=await client.offers())


@router.post("/tokens", status_code=201)
async def issue_token(client: Perdure, request: Request, body: TokenRequest) -> Token:
    """A token that a tenant's end user may hold, in a browser or a chat front end."""
    expires = round(time.time() + max(body.expires_in, 1))
    return _sign(request.app.state.token, body, await client.tenant(body.tenant).grant_token(expires), expires)


@router.delete("/tokens/{token_id}", status_code=204)
async def revoke_token(client: Perdure, token_id: str) -> None:
    """Revoke an end user's token. Its streams end too."""
    await client.revoke_token(token_id)


@router.get("/usage", response_model=UsageReport, responses={200: {"content": {"text/csv": {}}}})
async def get_usage(client: Perdure, period: Annotated[Period, Query()]) -> UsageReport | Response:
    """Tokens and cost by day, tenant and model."""
    rows = await client.usage(since=period.since, until=period.until)
    return Response(as_csv(rows), media_type="text/csv") if period.format == "csv" else UsageReport(items=rows)


@router.delete("/tenants/{name}", status_code=204)
async def erase_tenant(client: Perdure, name: str) -> None:
    """Stop the tenant's turns, and remove everything of theirs. If it is cut short, call it again."""
    await client.tenant(name).erase()
