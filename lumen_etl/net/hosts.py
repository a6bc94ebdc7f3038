"""Checks the host name and the origin of a request, to keep other sites' pages away from the API and from Dagster.

The host name check stops DNS rebinding, in which a site points its own name at this machine's address.
"""

import ipaddress
import re
import socket
from collections.abc import Callable, Collection

from lumen_etl.config.settings import Settings, host_and_port

# DNS rebinding needs a name, so any IP address is accepted as a host.
_IP_ADDRESS = r"\[[0-9a-f:.]+\]|[0-9]+(\.[0-9]+){3}"
REFUSAL = "this server does not answer to that host name; see API_ALLOWED_HOSTS"


def is_loopback(bind_addr: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(*host_and_port(bind_addr))[0][4][0]).is_loopback


def allowed_host_pattern(settings: Settings, bind_addr: str) -> re.Pattern[str]:
    """Returns a pattern that fully matches the `Host` headers that a server on `bind_addr` should accept.

    A page that rebinds its site's name to loopback still sends that name, and so does not match. A server that listens
    beyond loopback accepts any name, unless API_ALLOWED_HOSTS is set.
    """
    if not is_loopback(bind_addr) and not settings.api_allowed_hosts:
        return re.compile(".*")
    names = map(re.escape, ("localhost", host_and_port(bind_addr)[0], *settings.api_allowed_hosts))
    return re.compile(f"({_IP_ADDRESS}|{'|'.join(names)})(:[0-9]+)?", re.IGNORECASE)


def is_foreign_page(header: Callable[[str], str | None], settings: Settings, granted: Collection[str] = ()) -> bool:
    """Returns whether a browser sent the request for a page of another origin that is not in `granted`.

    `header` returns the request's header of a given name. `granted` holds origins in lower case, or `*` for all.
    """
    origin = (header("origin") or "").lower()
    if "*" in granted or origin in granted:
        return False
    if site := header("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers leave Sec-Fetch-Site out over plain HTTP and for WebSockets, but they still name the origin.
    host = origin.partition("//")[2] or origin
    requested_hosts = {(header(name) or "").lower() for name in ("host", "x-forwarded-host")}
    is_listed = host.partition(":")[0] in map(str.lower, settings.api_allowed_hosts)
    return bool(origin) and host not in requested_hosts and not is_listed
