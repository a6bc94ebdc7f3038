"""Sends a webhook delivery as a signed POST. It imports aiohttp, so the API imports it only to send a test ping."""

import socket
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, NamedTuple, Self

import aiohttp
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from lumen_api.webhooks import targets
from lumen_api.webhooks.deliveries import Delivery
from lumen_etl import __version__
from lumen_etl.config.settings import Settings
from lumen_etl.formats import signatures

_MAX_REPLY_BYTES = 16 << 10
_WRONG_KEY = "the secret was encrypted with another WEBHOOK_ENCRYPTION_KEY; restore that key, or rotate the secret"


class Result(NamedTuple):
    """The HTTP status, or None if no reply came, and the error, or None if the delivery succeeded."""

    status: int | None
    error: str | None


class _RefusedError(OSError):
    """The target's address is not one that webhooks may be sent to."""


class Sender:
    """An HTTP client for deliveries, used with `async with`. `box` decrypts the subscriptions' secrets."""

    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._settings, self._box = settings, box

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(
            limit=0, socket_factory=self._guarded_socket, resolver=aiohttp.ThreadedResolver()
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={"User-Agent": f"lumen-etl/{__version__}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(
                self._settings.webhook_total_timeout_secs,
                self._settings.webhook_connect_timeout_secs,
                ceil_threshold=1e9,
            ),
        )
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        await self._session.close()

    def _guarded_socket(self, info: Any) -> socket.socket:
        """Returns a socket for the resolved address, or raises if webhooks may not be sent to that address.

        The check is on the very address that is connected to, so a DNS name cannot change its answer afterwards.
        """
        family, kind, protocol, _, address = info
        try:
            is_allowed = targets.is_allowed(address[0], self._settings.webhook_allow_private_targets)
        except ValueError:
            is_allowed = False
        if not is_allowed:
            raise _RefusedError(targets.REFUSAL)
        return socket.socket(family, kind, protocol)

    async def send(self, delivery: Delivery) -> Result:
        """Posts the delivery once, and returns the outcome.

        An error never quotes the receiver's reply, because the subscriber may have no right to see it.
        """
        try:
            async with self._session.post(
                delivery.endpoint.url, data=delivery.body, headers=self._headers(delivery), allow_redirects=False
            ) as response:
                if (response.content_length or _MAX_REPLY_BYTES) < _MAX_REPLY_BYTES:
                    await response.read()  # Reading a short reply lets the connection be used again.
                return Result(response.status, None if 200 <= response.status < 300 else f"HTTP {response.status}")
        except CryptoError:
            return Result(None, _WRONG_KEY)
        except TimeoutError:
            return Result(None, "timed out")
        except aiohttp.ClientSSLError:
            return Result(None, "the TLS handshake or certificate failed")
        except aiohttp.ClientConnectorDNSError:
            return Result(None, "the host name could not be resolved")
        except aiohttp.ClientConnectorError as error:
            return Result(None, targets.REFUSAL if targets.REFUSAL in str(error.os_error) else "could not connect")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return Result(None, f"the request failed ({type(error).__name__})")

    def _headers(self, delivery: Delivery) -> dict[str, str]:
        """Returns the delivery's headers. During a rotation, the old secret signs the first and the new one `-Next`."""
        encrypted = filter(None, (delivery.endpoint.previous_secret, delivery.endpoint.secret))
        signature_values = [
            signatures.webhook_signature(self._box.decrypt(secret).decode(), delivery.body) for secret in encrypted
        ]
        return {
            **dict(zip((signatures.WEBHOOK_HEADER, signatures.WEBHOOK_NEXT_HEADER), signature_values, strict=False)),
            "X-Lumenqraph-Delivery-Id": str(delivery.id),
            "X-Lumenqraph-Timestamp": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "X-Lumenqraph-Attempt": str(delivery.attempt),
            "X-Lumenqraph-Event": delivery.event,
        }
