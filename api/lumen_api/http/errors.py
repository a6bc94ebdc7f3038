"""Defines the API's errors, and turns every failure into a JSON reply with a `code` and an `error`."""

import logging
from collections.abc import Mapping

from apiflask import HTTPError
from flask import Flask, Response
from psycopg.errors import InvalidObjectDefinition, LockNotAvailable, QueryCanceled
from psycopg_pool import PoolTimeout
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from lumen_api.http.replies import reply
from lumen_etl.errors import ArgumentError
from lumen_etl.plugin.api.errors import ApiError as ApiError
from lumen_etl.plugin.api.errors import BadRequestError as BadRequestError
from lumen_etl.plugin.api.errors import NotFoundError as NotFoundError
from lumen_etl.plugin.api.errors import NotIndexedError as NotIndexedError
from lumen_etl.store.read.fetching import TooLargeError
from lumen_etl.store.read.paging import SearchTimeoutError

_log = logging.getLogger(__name__)
_RETRY = {"Retry-After": "5"}


class SimulationFailedError(ApiError):
    """The RPC server simulated a contract call, and the call failed."""

    status, code = 400, "simulation_failed"


class UnauthorizedError(ApiError):
    status, code = 401, "unauthorized"


class SpecUnavailableError(ApiError):
    """The contract's interface has not been fetched yet."""

    status, code = 404, "spec_unavailable"


class CursorExpiredError(ApiError):
    """Retention has dropped the ledgers that a cursor of the feed needs."""

    status, code = 410, "cursor_expired"


class NoSpecError(ApiError):
    """The contract has no interface, as with a Stellar Asset Contract."""

    status, code = 422, "sac_not_supported"


class RateLimitedError(ApiError):
    status, code = 429, "rate_limited"


class BadGatewayError(ApiError):
    status, code = 502, "bad_gateway"


class UnavailableError(ApiError):
    status, code = 503, "unavailable"


def to_api_error(error: Exception) -> ApiError:
    """Returns the `ApiError` to show the caller for any exception. An unexpected one is logged and its text hidden."""
    match error:
        case ApiError():
            return error
        case ArgumentError() | SearchTimeoutError() | TooLargeError():
            return BadRequestError(str(error))
        case ValidationError():
            problem = error.errors()[0]
            name = f"{problem['loc'][0]}: " if problem["loc"] else ""
            return BadRequestError(name + problem["msg"].removeprefix("Value error, "))
        case HTTPError(__cause__=ValidationError() as cause):
            return to_api_error(cause)
        case HTTPError() if error.status_code < 500:
            return _with_status(error.status_code, str(error.message), {})
        case HTTPException(code=int(status)) if status < 500:
            headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
            return _with_status(status, "the body is not valid JSON" if status == 400 else error.name.lower(), headers)
        case LockNotAvailable():
            return UnavailableError("a table that this request needs is locked; try again later", _RETRY)
        case InvalidObjectDefinition():  # A broken view raises this, with the reason.
            return UnavailableError(str(error.diag.message_primary))
        case QueryCanceled():
            return UnavailableError("the database took too long; ask for less, or try again later", _RETRY)
        case PoolTimeout():
            return UnavailableError("every connection to the database is busy; try again later", _RETRY)
        case RecursionError():
            return BadRequestError("the request is nested too deeply")
    _log.error("A request failed", exc_info=error)
    return ApiError("internal error")


def _with_status(status: int, message: str, headers: Mapping[str, str]) -> ApiError:
    """Returns an error with this HTTP status and the `code` that suits it best."""
    kinds = {kind.status: kind for kind in (UnauthorizedError, NotFoundError, RateLimitedError)}
    error = kinds.get(status, BadRequestError)(message, headers)
    error.status = status
    return error


def error_reply(cause: Exception) -> Response:
    """Returns the JSON reply for any exception."""
    error = to_api_error(cause)
    message = str(error).encode(errors="replace").decode()  # The message can quote half of a surrogate pair.
    response = reply({"code": error.code, "error": message, **error.details}, error.status)
    response.headers.update(error.headers)
    return response


def install(app: Flask) -> None:
    """Makes `app` answer every exception with a JSON error."""
    for kind in (HTTPError, Exception):
        app.register_error_handler(kind, error_reply)
