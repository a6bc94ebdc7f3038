"""Removes secrets, such as the API keys in URLs and headers, from error messages."""

import re
from collections.abc import Collection
from urllib.parse import unquote

_SHORTEST_SECRET = 6


def redact(text: str, sensitive: Collection[str]) -> str:
    """Returns the text with each sensitive string replaced by `***`, whether or not it is percent-encoded.

    The longer words within a sensitive string are replaced too, since a server may quote just the key from a URL.
    """
    pieces = {
        piece
        for item in sensitive
        for form in (item, unquote(item))
        for piece in (form, *re.split(r"[\s/?&=:@]", form))
    }
    for piece in sorted(pieces, key=len, reverse=True):
        if len(piece) >= _SHORTEST_SECRET or (piece and piece in sensitive):
            text = text.replace(piece, "***")
    return text
