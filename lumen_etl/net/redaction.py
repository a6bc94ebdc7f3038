"""Keeps the keys in URLs and headers out of messages."""

import re
from collections.abc import Collection
from urllib.parse import unquote

_SHORTEST_SECRET = 6


def redact(text: str, sensitive: Collection[str]) -> str:
    """Blanks each sensitive string, and each longer word of it, since a server may quote just the key."""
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
