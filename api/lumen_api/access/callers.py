"""Identifies a caller that has no API key by its address, and decides whether it is a program on this machine."""

import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple
from wsgiref.types import WSGIEnvironment

from lumen_etl.config.settings import Settings
from lumen_etl.net.hosts import is_loopback

_PROXY_HEADERS = frozenset(
    f"HTTP_{name}"
    for name in ("FORWARDED", "VIA", "X_FORWARDED_FOR", "X_FORWARDED_HOST", "X_FORWARDED_PROTO", "X_REAL_IP")
)
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_LONGEST_ADDRESS = 64


class Caller(NamedTuple):
    """A caller's address for rate limits, and whether it is on this machine and so needs no key."""

    address: str
    is_local: bool


class CallerIdentifier:
    """Tells who sent a request, trusting a proxy's headers only if the settings say so."""

    def __init__(self, settings: Settings) -> None:
        self._trusts_proxy, self._bind_address = settings.rate_limit_trust_xff, settings.api_bind_addr.lower()
        # Each of these settings is useful only on a server that other machines can reach.
        expects_strangers = self._trusts_proxy or settings.api_allowed_hosts or settings.anon_rate_limit_per_min
        self._is_private = is_loopback(settings.api_bind_addr) and not expects_strangers

    def identify(self, environ: WSGIEnvironment) -> Caller:
        return Caller(self._address(environ), self._is_local(environ))

    def _is_local(self, environ: WSGIEnvironment) -> bool:
        """Returns whether the caller is a program on this machine.

        A reverse proxy is also on this machine but speaks for others, so any sign of one makes the answer False.
        """
        host = environ.get("HTTP_HOST", "localhost")
        return (
            self._is_private
            and environ.keys().isdisjoint(_PROXY_HEADERS)
            and environ["SERVER_PROTOCOL"] not in ("HTTP/1.0", "HTTP/1")  # A bare nginx proxy_pass shows no other sign.
            and (_LOOPBACK_HOST.fullmatch(host) is not None or host.lower() == self._bind_address)
        )

    def _address(self, environ: WSGIEnvironment) -> str:
        """Returns the caller's address.

        In X-Forwarded-For only the last entry is used, since callers can forge the rest.
        """
        forwarded = environ.get("HTTP_X_FORWARDED_FOR", "") if self._trusts_proxy else ""
        last = forwarded.rpartition(",")[2].strip()[:_LONGEST_ADDRESS]
        return _rate_limit_address(last) or _rate_limit_address(environ.get("REMOTE_ADDR", "")) or "unknown"


@lru_cache(maxsize=1024)
def _rate_limit_address(text: str) -> str | None:
    """Returns the address that rate limits count, or None if `text` is not an IP address.

    For IPv6 that is the /64 prefix, because one customer has all the addresses in it.
    """
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
