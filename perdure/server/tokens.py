"""Short-lived signed tokens, each for one tenant's end user."""

import functools
import hashlib
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import jwt
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue

from perdure.tenancy import EndUser
from perdure.types.tenants import TenantName
from perdure.types.turns import TOO_LARGE

_AUDIENCE = "perdure"
MAX_METADATA_BYTES = 2048
"""A token travels in a header."""


def _small(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"{TOO_LARGE} 2 KiB; pass an id instead of the data")
    return metadata


class TokenRequest(EndUser, frozen=True):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    tenant: TenantName
    expires_in: Annotated[float, Field(gt=0, le=86_400)] = 3600
    """Seconds."""
    metadata: Annotated[dict[str, JsonValue], AfterValidator(_small)] = Field(default={})
    """Of each turn that the token starts. Its holder can read it."""


class Token(BaseModel):
    token: str
    expires_at: datetime


def issue(main_token: str, request: TokenRequest) -> Token:
    expires = round(time.time() + max(request.expires_in, 1))
    claims = {"aud": _AUDIENCE, "sub": request.tenant, "exp": expires}
    token = jwt.encode(claims | request.model_dump(include={"metadata", "agents"}), _key(main_token), "HS256")
    return Token(token=token, expires_at=datetime.fromtimestamp(expires, UTC))


def read(token: str, main_tokens: Sequence[str]) -> tuple[str, EndUser] | None:
    """The tenant and the user, if one of these signed it. Raises `jwt.ExpiredSignatureError`."""
    for main_token in main_tokens if token.count(".") == 2 else ():
        try:
            claims = jwt.decode(token, _key(main_token), ["HS256"], {"require": ["exp", "sub"]}, audience=_AUDIENCE)
        except jwt.ExpiredSignatureError:
            raise
        except jwt.InvalidTokenError:
            continue
        return claims["sub"], EndUser.model_validate(claims)
    return None


@functools.cache
def _key(main_token: str) -> bytes:
    """Slow to derive, since whoever holds a signed token could try out guesses at a main token that a person chose."""
    return hashlib.scrypt(main_token.encode(), salt=b"perdure end-user tokens", n=2**14, r=8, p=1, dklen=32)
