"""/v1/tokens, /v1/usage and /v1/tenants"""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from perdure.errors import Forbidden
from perdure.server import tokens
from perdure.server.parameters import Perdure, Strict, is_end_user
from perdure.server.tokens import Token, TokenRequest
from perdure.types.agents import Offers
from perdure.types.tenants import DailyUsage, as_csv

router = APIRouter(prefix="/v1", tags=["tenants"])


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


@router.get("/me")
async def describe_caller(client: Perdure) -> Caller:
    """Whom this token speaks for, and the agents, tools and models that it may choose."""
    return Caller(tenant=getattr(client, "name", None), end_user=is_end_user(client), offers=await client.offers())


@router.post("/tokens", status_code=201)
async def issue_token(client: Perdure, request: Request, body: TokenRequest) -> Token:
    """A token that a tenant's end user may hold, in a browser or a chat front end."""
    if is_end_user(client.tenant(body.tenant)):
        raise Forbidden("An end user's token may not make another.")
    return tokens.issue(request.app.state.token, body)


@router.get("/usage", response_model=UsageReport, responses={200: {"content": {"text/csv": {}}}})
async def get_usage(client: Perdure, period: Annotated[Period, Query()]) -> UsageReport | Response:
    """Tokens and cost by day, tenant and model."""
    rows = await client.usage(since=period.since, until=period.until)
    return Response(as_csv(rows), media_type="text/csv") if period.format == "csv" else UsageReport(items=rows)


@router.delete("/tenants/{name}", status_code=204)
async def erase_tenant(client: Perdure, name: str) -> None:
    """Stop the tenant's turns, and remove everything of theirs. If it is cut short, call it again."""
    await client.tenant(name).erase()
