"""Every error becomes an HTTP status and an RFC 9457 problem here."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from perdure import errors
from perdure.text import clean, cut
from perdure.types.messages import Omittable
from perdure.types.turns import TOO_LARGE

MEDIA_TYPE = "application/problem+json"


_STATUSES: dict[type, int] = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.InvalidRequest: 422,
    errors.QueueFull: 429,
    errors.Unavailable: 503,
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    error: Omittable[dict[str, str]] = None
    paths: Omittable[list[str]] = None
    """The files that conflict."""


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem. Its `detail` names the cause and the fix.",
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
}


def problem(
    scope: Scope, status: int, detail: str, headers: Mapping[str, str] | None = None, paths: list[str] | None = None
) -> Response:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=clean(cut(detail, 4000)), paths=paths)
    if scope["path"] in ("/v1/chat/completions", "/v1/models"):
        body.error = {"message": body.detail}  # all that OpenAI's clients show
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    return Response(body.model_dump_json(), status, {**retry, **(headers or {})}, MEDIA_TYPE)


def handle_all(app: FastAPI) -> None:
    for kind in (*_STATUSES, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer)


def status_of(error: errors.PerdureError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


async def _answer(request: Request, error: Exception) -> Response:
    match error:
        case errors.FileConflict():
            return problem(request.scope, 409, str(error), paths=error.paths)
        case errors.PerdureError():
            return problem(request.scope, status_of(error), str(error))
        case RequestValidationError():
            detail = "; ".join(map(_fault, error.errors()[:10])) + "."
            return problem(request.scope, 413 if TOO_LARGE in detail else 422, detail)
        case HTTPException(status_code=404 | 405):
            detail = f"There is no route {request.method} {request.scope['path'][:300]!r}. /docs lists the routes."
            return problem(request.scope, error.status_code, detail, error.headers)
        case HTTPException(__cause__=UnicodeDecodeError()):
            return problem(request.scope, 422, "The body is not UTF-8. Encode it so, or use JSON's \\u escapes.")
        case HTTPException():
            return problem(request.scope, error.status_code, error.detail, error.headers)
    return problem(request.scope, 500, "This is a bug in perdure. The server's log has the details.")


def _fault(fault: Mapping[str, Any]) -> str:
    """Names the wrong field and leaves out its value, which may be huge or secret."""
    where, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']}, at character {path[0]}"
    return f"{'.'.join(map(str, path)) or where}: {fault['msg'].removeprefix('Value error, ')}"
