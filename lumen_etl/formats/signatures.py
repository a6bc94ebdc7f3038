"""Defines what is signed and how, for the server and the client alike.

The server signs the feed's pages, stream frames and dump manifests with its Ed25519 key. It signs a webhook delivery
with an HMAC of the subscription's secret.
"""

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
    """Returns the short id by which a signature names its public key, which is given in hex."""
    return hashlib.sha256(bytes.fromhex(public_key)).hexdigest()[:16]


def canonical_query(parameters: Iterable[tuple[str, str]]) -> str:
    """Returns the parameters as a sorted query string, so that the server and the client sign the same text."""
    return urlencode(sorted(parameters))


def _message(purpose: Purpose, context: str, body: bytes) -> bytes:
    """Returns the bytes that are signed. They include the purpose, so that one kind of body cannot pass for another."""
    return f"lumen-etl {purpose}\n{context}\n{hashlib.sha256(body).hexdigest()}".encode()


class Signer:
    """Signs with the Ed25519 key that a 32-byte seed gives."""

    def __init__(self, seed: bytes) -> None:
        self._key = SigningKey(seed)
        self.public_key = bytes(self._key.verify_key).hex()
        self._id = key_id(self.public_key)

    def sign(self, purpose: Purpose, context: str, body: bytes) -> str:
        """Returns the signature of `body` as `KEY_ID:HEX`.

        `context` names the request that the body answers, so that it cannot be passed off as the answer to another.
        """
        return f"{self._id}:{self._key.sign(_message(purpose, context, body)).signature.hex()}"


def is_signed_by(public_key: str, signature: str, purpose: Purpose, context: str, body: bytes) -> bool:
    """Returns whether `signature` is what `Signer.sign` gives for these arguments with that key."""
    try:
        proof = bytes.fromhex(signature.partition(":")[2])
        VerifyKey(bytes.fromhex(public_key)).verify(_message(purpose, context, body), proof)
    except (CryptoError, ValueError):
        return False
    return True


def webhook_signature(secret: str, body: bytes) -> str:
    """Returns the value of a delivery's signature header."""
    return "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
