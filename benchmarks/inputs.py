"""Times `backfill` on inputs unlike the one that it was tuned on.

python -m benchmarks.inputs LAKE      (a local lake, to serve with 50 ms of latency)
"""

import argparse
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks.common import Home, new_home, show
from lumen_etl.chain.ranges import Span
from lumen_etl.sources.lake import Lake
from lumen_etl.store.postgres.database import scalar
from lumen_etl.testing import Chain, Transaction, account, contract, event, transaction, transfer, write, write_lake

LATENCY_SECS, REMOTE_LEDGERS = 0.05, 2_000
_HOLE = bytes(range(32))


class Encoded:
    """Stands in for a TransactionMeta, which stellar-sdk takes milliseconds to encode."""

    def __init__(self, xdr: bytes) -> None:
        self._xdr = xdr

    def pack(self, packer: Any) -> None:
        packer.pack_fopaque(len(self._xdr), self._xdr)


def soroban_chain(ledgers: int = 1_000, transactions: int = 100) -> Chain:
    """Each transaction has three nested events and four storage writes, all with fresh keys and values."""
    rng, chain, templates = random.Random(0), Chain(), []
    for number in range(200):
        own, user = contract(f"contract {number}"), account(f"user {number}")
        position = {"id": _HOLE, "legs": [{"amount": rng.getrandbits(90), "path": [user, own]} for _ in range(3)]}
        actions = [event(own, ["opened", user, [_HOLE, step]], {"position": position}) for step in range(3)]
        actions += [write(own, ["Position", _HOLE, step], position) for step in range(4)]
        templates.append(transaction(*actions).meta.to_xdr_bytes())
    for _ in range(ledgers):
        metas = (rng.choice(templates).replace(_HOLE, rng.randbytes(32)) for _ in range(transactions))
        chain.close(*(Transaction(Encoded(meta)) for meta in metas))
    return chain


def quiet_chain(ledgers: int = 50_000) -> Chain:
    """One transfer in a hundred ledgers."""
    chain = Chain()
    for number in range(ledgers // 100):
        chain.close(transfer(contract("token"), account("a"), account(f"user {number}"), number))
        chain.close_empty(99)
    return chain


class _Slow(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        time.sleep(LATENCY_SECS)
        super().do_GET()

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def served_slowly(lake: Path) -> Iterator[str]:
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Slow, directory=str(lake))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def measure(name: str, home: Home, lake: object, span: Span) -> None:
    seconds, memory = home.time("backfill", "--lake", lake, "--from", span.first, "--to", span.last)
    with home.connection() as connection:
        rows = scalar(connection, "select sum(row_count)::int8 from lumen.summaries")
        size = scalar(connection, "select pg_database_size(current_database())")
    rates = f"{span.size / seconds:,.0f} ledgers, {rows / seconds:,.0f} rows and {size / seconds / 1e6:.0f} MB a second"
    show(name, f"{seconds:.1f} s: {rates}; {memory} MB of memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    lake = parser.parse_args().lake.resolve()
    for name, make in (("nested events and heavy storage", soroban_chain), ("nearly empty ledgers", quiet_chain)):
        with new_home() as home:
            chain = make()
            written, span = write_lake(chain, home.folder / "lake"), Span(chain.first, chain.latest)
            del chain  # A child's peak memory starts from this process's.
            measure(name, home, written, span)
    extent = Lake(str(lake)).extent()
    assert extent
    with served_slowly(lake) as url:
        for name, source in (("the lake on local disk", lake), ("the same behind 50 ms", url)):
            with new_home() as home:
                measure(name, home, source, Span(extent.first, extent.first + REMOTE_LEDGERS - 1))


if __name__ == "__main__":
    main()
