"""Which host names a server answers to. A page that rebinds its own name to loopback still sends that name."""

import ipaddress
import re
import socket

from lumen_etl.settings import Settings, host_and_port

# An address cannot be rebound, so any is accepted.
_ADDRESS = r"\[[0-9a-f:.]+\]|[0-9]+(\.[0-9]+){3}"
REFUSAL = "this server does not answer to that host name; see API_ALLOWED_HOSTS"


def is_loopback(bind_addr: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(*host_and_port(bind_addr))[0][4][0]).is_loopback


def own_hosts(settings: Settings, bind_addr: str) -> re.Pattern[str]:
    """To match with the whole of a `Host` header."""
    if not is_loopback(bind_addr) and not settings.api_allowed_hosts:
        return re.compile(".*")
    names = map(re.escape, ("localhost", host_and_port(bind_addr)[0], *settings.api_allowed_hosts))
    return re.compile(f"({_ADDRESS}|{'|'.join(names)})(:[0-9]+)?", re.IGNORECASE)
