"""Response bodies."""

from typing import Any

import msgspec
from flask import Response


def reply(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, content_type="application/json")


def page_body(rows: list[Any], next_cursor: str | None) -> dict[str, Any]:
    return {"data": rows, "has_more": next_cursor is not None, "next_cursor": next_cursor}
