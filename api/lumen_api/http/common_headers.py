"""Adds the headers that every response has: a request id, and one that stops browsers from guessing at its type."""

import random
import re
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

_REQUEST_ID = re.compile(r"[ -~]{1,200}")
_NO_SNIFFING = "X-Content-Type-Options", "nosniff"


def with_common_headers(app: WSGIApplication) -> WSGIApplication:
    """Wraps `app` in middleware that adds the headers. A request keeps the id that it came with, if that is sane."""

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        given = environ.get("HTTP_X_REQUEST_ID")
        request_id = given if given and _REQUEST_ID.fullmatch(given) else _new_request_id()

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            return start_response(status, [*headers, ("x-request-id", request_id), _NO_SNIFFING], *error)

        return app(environ, start)

    return serve


def _new_request_id() -> str:
    """Returns a random UUID. It need not be secret, and `uuid4` makes a system call that would give up the GIL."""
    digits = random.randbytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
