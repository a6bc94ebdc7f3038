"""Keeps a GraphQL reply within its limit in bytes. An alias repeats a value, so the rows read do not bound it."""

from collections.abc import Callable
from typing import Any

import msgspec
from graphql import GraphQLError, GraphQLResolveInfo, get_named_type, is_leaf_type, is_non_null_type

from lumen_api.http.replies import Row

MAX_REPLY_BYTES = 16_000_000
_PUNCTUATION_BYTES = 4
_decode_fields = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


class ReplyMeter:
    """Middleware that adds up the size of one reply, and resolves no more fields once it is too large."""

    def __init__(self) -> None:
        self._bytes = 0

    def resolve(self, inner: Callable[..., Any], parent: Any, info: GraphQLResolveInfo, /, **arguments: Any) -> Any:
        if self._bytes > MAX_REPLY_BYTES:
            if is_non_null_type(info.return_type):
                raise GraphQLError("the reply is too large")
            return None
        value = inner(parent, info, **arguments)
        self._bytes += len(str(info.path.key)) + _PUNCTUATION_BYTES
        if is_leaf_type(get_named_type(info.return_type)):
            self._bytes += len(value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value))
        return value

    def checked(self, result: Row) -> Row:
        """Returns the result, or an error in its place if fields were left out of it."""
        if self._bytes <= MAX_REPLY_BYTES:
            return result
        message = f"the reply would be over the limit of {MAX_REPLY_BYTES // 10**6} MB; ask for fewer rows or fields"
        return {"data": None, "errors": [{"message": message, "extensions": {"code": "bad_request"}}]}


def with_plain_scalars(rows: list[Row]) -> list[Row]:
    """Returns the rows with each value in its JSON form.

    Lists and objects stay as JSON text, because they take many times the memory once parsed.
    """
    return [
        {name: text.copy() if memoryview(text)[0] in b"[{" else msgspec.json.decode(text) for name, text in row.items()}
        for row in _decode_fields(msgspec.json.encode(rows))
    ]
