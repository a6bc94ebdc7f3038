"""Checks the server's signatures."""

import re

from lumen_etl.client.errors import IntegrityError, UsageError
from lumen_etl.client.transport import Transport, decoded
from lumen_etl.formats import signatures

_LOOPBACK = re.compile(r"localhost|::1|127(\.[0-9]+){3}")


class Trust:
    """Checks signatures against a pinned public key, or else against the keys that the server lists."""

    def __init__(self, transport: Transport, public_key: str | None, *, strict: bool) -> None:
        self._transport, self._strict, self._is_pinned = transport, strict, public_key is not None
        url = transport.http.base_url
        if strict and not public_key and url.scheme == "http" and not _LOOPBACK.fullmatch(url.host):
            raise UsageError("over plain HTTP anyone could supply the key, so strict mode needs `public_key`")
        try:
            self._keys = {} if public_key is None else {signatures.key_id(public_key): public_key}
        except ValueError as error:
            raise UsageError("public_key is not hex, as /v1/keys gives it") from error

    def check(
        self, signature: str | None, purpose: signatures.Purpose, context: str, body: bytes, *, required: bool = False
    ) -> None:
        """Raises IntegrityError unless the signature is right for this body, purpose and context.

        A missing signature is accepted, unless it is `required` or the client is strict.
        """
        if signature is None:
            if required or self._strict:
                raise IntegrityError(f"the {purpose} is not signed")
            return
        key_id = signature.partition(":")[0]
        if key_id not in self._keys and not self._is_pinned:
            listed = decoded(self._transport.send("GET", "/v1/keys")[0], dict[str, list[dict[str, str]]])
            self._keys = {key["key_id"]: key["public_key"] for key in listed["keys"]}
        if key_id not in self._keys:
            raise IntegrityError(f"the {purpose} is signed with an unknown key, {key_id[:16]}")
        if not signatures.is_signed_by(self._keys[key_id], signature, purpose, context, body):
            raise IntegrityError(f"the {purpose}'s signature is wrong")
