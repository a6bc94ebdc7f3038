"""What is signed and how, for the server and the client alike."""

import hashlib
import hmac
from collections.abc import Iterable
from typing import Literal
from urllib.parse import urlencode

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

Purpose = Literal["page", "frame", "manifest"]

FEED_HEADER = "X-Lumen-Signature"
WEBHOOK_HEADER, WEBHOOK_NEXT_HEADER = "X-Lumenqraph-Signature", "X-Lumenqraph-Signature-Next"


def key_id(public_key: str) -> str:
    return hashlib.sha256(bytes.fromhex(public_key)).hexdigest()[:16]


def canonical_query(parameters: Iterable[tuple[str, str]]) -> str:
    """A query string, spelled one way."""
    return urlencode(sorted(parameters))


def _message(purpose: Purpose, context: str, body: bytes) -> bytes:
    return f"lumen-etl {purpose}\n{context}\n{hashlib.sha256(body).hexdigest()}".encode()


class Signer:
    def __init__(self, seed: bytes) -> None:
        self._key = SigningKey(seed)
        self.public_key = bytes(self._key.verify_key).hex()
        self._id = key_id(self.public_key)

    def sign(self, purpose: Purpose, context: str, body: bytes) -> str:
        """`KEY_ID:HEX`. `context` is what the body answers, so that it cannot stand in for another answer."""
        return f"{self._id}:{self._key.sign(_message(purpose, context, body)).signature.hex()}"


def is_signed_by(public_key: str, signature: str, purpose: Purpose, context: str, body: bytes) -> bool:
    try:
        proof = bytes.fromhex(signature.partition(":")[2])
        VerifyKey(bytes.fromhex(public_key)).verify(_message(purpose, context, body), proof)
    except (CryptoError, ValueError):
        return False
    return True


def webhook_signature(secret: str, body: bytes) -> str:
    return "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
