"""Defines the errors that a plugin raises to refuse a request. The API reports each as `{"code", "error"}`."""

from collections.abc import Mapping


class ApiError(Exception):
    """A failure whose message is shown to the caller. `details` become further fields of the reply."""

    status, code = 500, "internal_error"

    def __init__(self, message: str, headers: Mapping[str, str] = {}, **details: object) -> None:
        super().__init__(message)
        self.headers, self.details = headers, details


class BadRequestError(ApiError):
    status, code = 400, "bad_request"


class NotFoundError(ApiError):
    status, code = 404, "not_found"


class NotIndexedError(ApiError):
    """The answer depends on ledgers that are not indexed, so a backfill would give one."""

    status, code = 409, "not_indexed"
