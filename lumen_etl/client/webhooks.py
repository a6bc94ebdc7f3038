"""Lets a program that receives webhooks check their signatures."""

import hmac
from collections.abc import Mapping
from typing import Any

import msgspec

from lumen_etl.client.errors import IntegrityError, UsageError
from lumen_etl.formats.signatures import WEBHOOK_HEADER, WEBHOOK_NEXT_HEADER, webhook_signature


def verify_webhook(secret: str, body: bytes, headers: Mapping[str, str]) -> Any:
    """Returns the parsed body if the secret signed those exact bytes, and raises IntegrityError if not.

    During a rotation, either secret works.
    """
    if not secret:
        raise UsageError("the secret is empty")
    names, expected = {WEBHOOK_HEADER.lower(), WEBHOOK_NEXT_HEADER.lower()}, webhook_signature(secret, body).encode()
    offered = [value.encode(errors="replace") for name, value in headers.items() if name.lower() in names]
    if not any(hmac.compare_digest(signature, expected) for signature in offered):
        raise IntegrityError("the webhook's signature is missing or wrong")
    return msgspec.json.decode(body)
