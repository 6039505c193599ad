"""/v1/turns: what a turn did to the files."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from perdure.server.parameters import Perdure, Strict
from perdure.types.snapshots import Diff, LastingCall

router = APIRouter(prefix="/v1/turns", tags=["files"])

PATCH = "text/x-diff"


class Form(Strict):
    step: int | None = None
    """Just this step, counted from 1."""
    format: Literal["patch", "json", "stat"] = "patch"
    """`stat` is `json` without the patches."""


class Undo(Strict):
    step: int | None = None
    """The first step to take back."""


class FromStep(Strict):
    from_step: int = 1


class Preview(BaseModel):
    calls: list[LastingCall]


@router.get("/{turn_id}/diff", response_model=Diff, responses={200: {"content": {PATCH: {}}}})
async def diff_turn(client: Perdure, turn_id: str, form: Annotated[Form, Query()]) -> Diff | Response:
    """What the turn's finished calls changed: as a patch that `git apply` takes, or as JSON."""
    if form.format != "patch":
        return await client.diff(turn_id, step=form.step, patches=form.format == "json")
    patch = await client.patch(turn_id, step=form.step)
    return Response(patch, media_type=PATCH, headers={"X-Content-Type-Options": "nosniff"})


@router.post("/{turn_id}/undo")
async def undo_turn(client: Perdure, turn_id: str, body: Undo | None = None) -> Diff:
    """Take back the turn's changes. A conflict changes nothing, and gives 409 with the `paths`."""
    return await client.undo(turn_id, step=body.step if body else None)


@router.post("/{turn_id}/redo")
async def redo_turn(client: Perdure, turn_id: str) -> Diff:
    """Take back the turn's latest undo."""
    return await client.redo(turn_id)


@router.post("/{turn_id}/apply")
async def apply_turn(client: Perdure, turn_id: str) -> Diff:
    """Merge an isolated conversation's changes into the workspace. A conflict changes nothing, and gives 409."""
    return await client.apply(turn_id)


@router.get("/{turn_id}/retry")
async def preview_retry(client: Perdure, turn_id: str, query: Annotated[FromStep, Query()]) -> Preview:
    """The calls whose effects outside the files a retry from that step cannot take back."""
    return Preview(calls=await client.lasting_calls(turn_id, query.from_step))
