"""Serves the routes that issue, list, revoke and rotate API keys."""

from typing import Annotated

from apiflask import APIBlueprint
from flask import Response, request
from pydantic import Field

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.errors import BadRequestError, NotFoundError
from lumen_api.http.parameters import Parameters, Time
from lumen_api.http.replies import reply
from lumen_etl.store.access import api_keys

routes = APIBlueprint("admin", __name__)
_Label = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,200}$")]


class NewKey(Parameters):
    name: _Label
    tier: _Label = "free"
    rate_limit_per_min: int = Field(api_keys.DEFAULT_RATE_LIMIT, ge=0, lt=2**31, strict=True)
    """0 is unlimited."""
    scopes: list[api_keys.KeyScope] | None = None
    """All but `admin` unless given."""
    expires_at: Time | None = None


class Grace(Parameters):
    grace_seconds: int | None = Field(None, ge=0, le=604_800, strict=True)
    """How long the old one keeps working."""


def requested_grace_seconds() -> int | None:
    """Returns `grace_seconds` from the request's body, or None if the field or the whole body is left out."""
    return Grace.model_validate(request.get_json(force=True) if request.get_data() else {}).grace_seconds


def _find_key(prefix: str) -> api_keys.ApiKey:
    """Returns the key whose hash starts with `prefix`, or raises `NotFoundError`."""
    if (key := backend().db.write(api_keys.find, prefix)) is None:
        raise NotFoundError("no key has that key_hash_prefix")
    return key


@routes.post("/admin/keys")
@needs("admin")
@routes.input(NewKey, "json", "body")
@routes.output(shapes.IssuedKey, 201)
def create_key(body: NewKey) -> Response:
    """Issues a key, which is shown only now."""
    text, key = backend().db.write(api_keys.create, **body.model_dump(exclude_none=True))
    return reply(key.shown() | {"key": text}, 201)


@routes.get("/admin/keys")
@needs("admin")
@routes.output(shapes.ApiKeys)
def list_keys() -> Response:
    """Every key, newest first."""
    return reply({"data": [key.shown() for key in backend().db.write(api_keys.list_keys)]})


@routes.post("/admin/keys/<prefix>/revoke")
@needs("admin")
@routes.output(shapes.ApiKey)
def revoke_key(prefix: str) -> Response:
    """Ends a key within two seconds."""
    return reply(backend().db.write(api_keys.revoke, _find_key(prefix)).shown())


@routes.post("/admin/keys/<prefix>/rotate")
@needs("admin")
@routes.output(shapes.IssuedKey, 201)
def rotate_key(prefix: str) -> Response:
    """Issues a key in the place of another, which works for `grace_seconds` (0) more."""
    grace = requested_grace_seconds() or 0
    if (old := _find_key(prefix)).revoked:
        raise BadRequestError("that key is revoked")
    text, key = backend().db.write(api_keys.rotate, old, grace)
    return reply(key.shown() | {"key": text}, 201)
