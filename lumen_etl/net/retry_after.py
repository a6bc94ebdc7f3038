"""The HTTP header with which a server asks for a pause."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_MAX_SECS = 300


def retry_after_secs(headers: Mapping[str, str]) -> float | None:
    """Retry-After is a number of seconds or a date. None if it is absent or malformed."""
    text = headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        return float(min(max(seconds, 0), _MAX_SECS))
    return None
