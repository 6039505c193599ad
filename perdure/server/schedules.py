"""What starts a turn by itself: a schedule at a time, and a trigger on another system's signed event."""

import hmac
import json
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field, JsonValue
from starlette.datastructures import Headers

from perdure import templates
from perdure.errors import Conflict, InvalidRequest, NotFound
from perdure.server.requests import Paging, Perdure, Strict
from perdure.server.routes import NewTurn
from perdure.settings import TriggerSettings, webhook_signature
from perdure.text import digest
from perdure.types.requests import Id, TurnRequest
from perdure.types.schedules import Run, Schedule, Timing
from perdure.types.turns import Page

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
TOLERANCE = 300
"""Seconds by which a Standard Webhooks timestamp may be off."""

triggers = APIRouter(prefix="/v1/triggers", tags=["triggers"])
schedules = APIRouter(prefix="/v1/schedules", tags=["schedules"])


class NewSchedule(Timing, NewTurn, frozen=True):
    """When to start a turn, and that turn's fields. Its `message` can name `{due}` and `{date}`."""

    name: Id


class Trigger(Strict):
    since: Annotated[AwareDatetime, Field(gt=_EARLIEST, lt=_LATEST)] | None = None
    """Makes the request safe to repeat: if it has a run that was due after this time, that one is given."""


@schedules.post("", status_code=201)
async def create_schedule(client: Perdure, body: NewSchedule) -> Schedule:
    """Create a schedule. The same one again changes nothing, and another of that name gives 409."""
    return await client.schedules.create(**body.choices())


@schedules.get("")
async def list_schedules(client: Perdure, paging: Annotated[Paging, Query()]) -> Page[Schedule]:
    """Schedules, newest first, each with its latest run."""
    return await client.schedules.page(**dict(paging))


@schedules.get("/{name}")
async def get_schedule(client: Perdure, name: str, runs: Annotated[int, Query(ge=0, le=1000)] = 10) -> Schedule:
    """A schedule, with its next times and its latest runs."""
    return await client.schedules.get(name, runs=runs)


@schedules.post("/{name}/pause")
async def pause_schedule(client: Perdure, name: str) -> Schedule:
    """Start no more turns."""
    return await client.schedules.pause(name)


@schedules.post("/{name}/resume")
async def resume_schedule(client: Perdure, name: str) -> Schedule:
    """Go on with the next time."""
    return await client.schedules.resume(name)


@schedules.post("/{name}/trigger", status_code=202)
async def trigger_schedule(client: Perdure, name: str, body: Trigger | None = None) -> Run:
    """Run it now."""
    return await client.schedules.trigger(name, since=body.since if body else None)


@schedules.delete("/{name}", status_code=204)
async def delete_schedule(client: Perdure, name: str) -> None:
    """Delete it. Its turns stay."""
    await client.schedules.delete(name)


class Triggered(BaseModel):
    turn_id: str


@triggers.post(
    "/{name}", status_code=202, response_model=Triggered, responses={204: {"description": "Left out by `when`"}}
)
async def deliver_event(client: Perdure, request: Request, name: str) -> Triggered | Response:
    """Start the trigger's turn. The signature is the only credential, and a repeat gives the same turn."""
    if (trigger := client.settings.triggers.get(name)) is None:
        raise NotFound(f"There is no trigger {name[:100]!r}.")
    body = await request.body()
    delivery = _verify(trigger, request.headers, body)
    turn_id, client = f"{name}-{digest(delivery)}", client.tenant(trigger.tenant) if trigger.tenant else client
    with suppress(NotFound):  # whatever the trigger's settings have become since
        return Triggered(turn_id=(await client.turn(turn_id)).id)
    event = _read(trigger, request.headers, body)
    if not all(_is_among(templates.lookup(event, path), wanted) for path, wanted in trigger.when.items()):
        return Response(status_code=204)

    def fill(template: str) -> str:
        try:
            return templates.fill(template, lambda path: templates.lookup(event, path))
        except templates.Blank as blank:
            fix = f"Narrow the trigger's `when`, or write {{{blank}?}}."
            raise InvalidRequest(f"The event has no {str(blank)!r}, which the trigger names. {fix}") from None

    fields = trigger.model_dump(include=set(TurnRequest.model_fields))
    own = {key: fill(value) if isinstance(value, str) else value for key, value in trigger.metadata.items()}
    fields |= {"message": fill(trigger.message), "metadata": {"trigger": name, **own}, "source": "trigger"}
    if trigger.conversation_id:
        fields["conversation_id"] = _conversation(name, fill(trigger.conversation_id))
    try:
        await client.start(**fields, turn_id=turn_id, unattended=True)
    except Conflict as conflict:  # another server, with other settings, may have been a moment sooner
        try:
            await client.turn(turn_id)
        except NotFound:
            raise conflict from None
    return Triggered(turn_id=turn_id)


def _verify(trigger: TriggerSettings, headers: Headers, body: bytes) -> str:
    """Check the signature, and return the delivery's id."""
    if trigger.signature == "github":
        id, given = headers.get("x-github-delivery"), [headers.get("x-hub-signature-256", "")]
        wanted = f"sha256={hmac.digest(trigger.secret.encode(), body, 'sha256').hex()}"
        needs = "X-GitHub-Delivery and X-Hub-Signature-256"
    else:
        id, sent = headers.get("webhook-id"), headers.get("webhook-timestamp", "")
        given = headers.get("webhook-signature", "").split()
        needs = "webhook-id, webhook-timestamp and webhook-signature"
        wanted = webhook_signature(trigger.secret, id or "", sent, body)
        if not (sent.isdecimal() and len(sent) < 12 and abs(int(sent) - time.time()) <= TOLERANCE):
            raise HTTPException(401, f"The header webhook-timestamp must be within {TOLERANCE} seconds of now.")
    if not (id and any(hmac.compare_digest(each.encode(), wanted.encode()) for each in given)):
        raise HTTPException(401, f"The signature is missing or wrong. Check the secret, and send {needs}.")
    return id


def _read(trigger: TriggerSettings, headers: Headers, body: bytes) -> JsonValue:
    """GitHub says in a header which kind of event it is. Here that is the field `github_event`."""
    try:
        event: JsonValue = json.loads(body)
    except ValueError:
        raise InvalidRequest("The body is not JSON.") from None
    if trigger.signature == "github" and isinstance(event, dict):
        return event | {"github_event": headers.get("x-github-event")}
    return event


def _is_among(value: JsonValue, wanted: JsonValue) -> bool:
    return templates.as_text(value) in map(templates.as_text, wanted if isinstance(wanted, list) else [wanted])


def _conversation(name: str, text: str) -> str:
    """It begins with the trigger's name, so that no event can choose another's conversation."""
    id = f"{name}:{quote(text, safe=' #:@', errors='replace').replace('%2F', '|')}"
    return id if len(id) <= 200 else f"{id[:160]}{digest(id)}"
