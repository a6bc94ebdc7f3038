"""Every failure as `{"code", "error"}`."""

import logging

from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from lumen_api.replies import reply

_log = logging.getLogger(__name__)


class ApiError(Exception):
    status: int
    code: str


class BadRequestError(ApiError):
    status, code = 400, "bad_request"


class NotFoundError(ApiError):
    status, code = 404, "not_found"


def install(app: Flask) -> None:
    @app.errorhandler(Exception)
    def render(error: Exception) -> Response:
        if isinstance(error, ApiError):
            return reply({"code": error.code, "error": str(error)}, error.status)
        if isinstance(error, HTTPException) and error.code and error.code < 500:
            code = NotFoundError.code if error.code == NotFoundError.status else BadRequestError.code
            response = reply({"code": code, "error": error.name.lower()}, error.code)
            response.headers.extend(header for header in error.get_headers() if header[0] != "Content-Type")
            return response
        _log.error("A request failed", exc_info=error)
        return reply({"code": "internal_error", "error": "internal error"}, 500)
