"""Parses Retry-After, the HTTP header with which a server asks for a pause."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_MAX_SECS = 300


def retry_after_secs(headers: Mapping[str, str]) -> float | None:
    """Returns the seconds to wait, up to five minutes, or None if the header is absent or malformed.

    The header holds either a number of seconds or a date.
    """
    text = headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        return float(min(max(seconds, 0), _MAX_SECS))
    return None
