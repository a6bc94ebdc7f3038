"""Keeps other sites' pages away from the API and from Dagster, by the host name and the origin of a request."""

import ipaddress
import re
import socket
from collections.abc import Callable, Collection

from lumen_etl.config.settings import Settings, host_and_port

# An address cannot be rebound, so any is accepted.
_ADDRESS = r"\[[0-9a-f:.]+\]|[0-9]+(\.[0-9]+){3}"
REFUSAL = "this server does not answer to that host name; see API_ALLOWED_HOSTS"


def is_loopback(bind_addr: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(*host_and_port(bind_addr))[0][4][0]).is_loopback


def own_hosts(settings: Settings, bind_addr: str) -> re.Pattern[str]:
    """Matches the whole of a `Host` header. A page that rebinds its own name to loopback still sends that name."""
    if not is_loopback(bind_addr) and not settings.api_allowed_hosts:
        return re.compile(".*")
    names = map(re.escape, ("localhost", host_and_port(bind_addr)[0], *settings.api_allowed_hosts))
    return re.compile(f"({_ADDRESS}|{'|'.join(names)})(:[0-9]+)?", re.IGNORECASE)


def is_foreign_page(header: Callable[[str], str | None], settings: Settings, granted: Collection[str] = ()) -> bool:
    """Whether a browser sent the request for a page of another origin, and not one of those `granted`."""
    origin = (header("origin") or "").lower()
    if "*" in granted or origin in granted:
        return False
    if site := header("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers leave that header out over plain HTTP and for WebSockets, but they still name the origin.
    host = origin.partition("//")[2] or origin
    own = {(header(name) or "").lower() for name in ("host", "x-forwarded-host")}
    is_listed = host.partition(":")[0] in map(str.lower, settings.api_allowed_hosts)
    return bool(origin) and host not in own and not is_listed
