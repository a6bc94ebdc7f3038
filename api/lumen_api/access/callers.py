"""Tells callers without a key apart, and those on this machine from those whom a proxy passes on."""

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
    address: str
    is_local: bool


class Callers:
    def __init__(self, settings: Settings) -> None:
        self._trusts_proxy, self._own_host = settings.rate_limit_trust_xff, settings.api_bind_addr.lower()
        # Each of these settings is of use only on a server that strangers reach.
        expects_strangers = self._trusts_proxy or settings.api_allowed_hosts or settings.anon_rate_limit_per_min
        self._is_private = is_loopback(settings.api_bind_addr) and not expects_strangers

    def identify(self, environ: WSGIEnvironment) -> Caller:
        return Caller(self._address(environ), self._is_local(environ))

    def _is_local(self, environ: WSGIEnvironment) -> bool:
        """Whether the caller is a program on this machine. A proxy is one too, so any sign of one counts against."""
        host = environ.get("HTTP_HOST", "localhost")
        return (
            self._is_private
            and environ.keys().isdisjoint(_PROXY_HEADERS)
            and environ["SERVER_PROTOCOL"] not in ("HTTP/1.0", "HTTP/1")  # A bare nginx proxy_pass shows no other sign.
            and (_LOOPBACK_HOST.fullmatch(host) is not None or host.lower() == self._own_host)
        )

    def _address(self, environ: WSGIEnvironment) -> str:
        """Only the last forwarded address is the proxy's own word."""
        forwarded = environ.get("HTTP_X_FORWARDED_FOR", "") if self._trusts_proxy else ""
        last = forwarded.rpartition(",")[2].strip()[:_LONGEST_ADDRESS]
        return _subscriber(last) or _subscriber(environ.get("REMOTE_ADDR", "")) or "unknown"


@lru_cache(maxsize=1024)
def _subscriber(text: str) -> str | None:
    """One IPv6 subscriber has a whole /64."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))
