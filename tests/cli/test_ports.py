"""An address that is chosen for a server stays free until the server starts."""

import socket

from lumen_etl.cli.ports import require_free, unused_address


def test_the_system_gives_a_chosen_port_to_no_other_server():
    """Linux picks among about 7,000 ports, so a port that was only probed would come up dozens of times here."""
    chosen = [unused_address() for _ in range(100)]
    assert len(set(chosen)) == len(chosen)
    for _ in range(3000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert f"127.0.0.1:{other.getsockname()[1]}" not in chosen
    for address in chosen:
        require_free(address, "the API", "API_BIND_ADDR")
