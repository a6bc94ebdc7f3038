"""Checks and chooses the addresses on which services listen."""

import socket

from lumen_etl.config.settings import host_and_port
from lumen_etl.errors import ConfigError
from lumen_etl.net.free_ports import reserve_port


def require_free(address: str, service: str, setting: str) -> None:
    """Raises ConfigError if nothing can listen on the address. The message names the service and its setting."""
    try:
        host, port = host_and_port(address)
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0].lower()
        raise ConfigError(
            f"{service} cannot listen on {address}: {reason}. Stop what is using it, or choose another with {setting}"
        ) from None


def local_url(address: str) -> str:
    """Returns the URL at which this machine reaches a server that listens on the address."""
    host, port = host_and_port(address)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def unused_address() -> str:
    """Returns a loopback HOST:PORT on which nothing is listening now."""
    return f"127.0.0.1:{reserve_port()}"
