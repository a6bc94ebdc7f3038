"""Chooses a loopback port for a server that is about to start."""

import socket


def reserve_port() -> int:
    """Returns a port that a server can listen on, and that the system gives to no other socket for about a minute."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        # The side that closes first stays in TIME_WAIT. Servers may still take the port, since they set SO_REUSEADDR.
        probe.accept()[0].close()
        port: int = probe.getsockname()[1]
    return port
