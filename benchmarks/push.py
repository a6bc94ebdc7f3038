"""Times webhooks and streams, while ledgers of a lake are committed one at a time. Needs `wrk`.

python -m benchmarks.push LAKE
"""

import argparse
import asyncio
import itertools
import statistics
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx
from aiohttp import web

from benchmarks.api import busy_paths, load
from benchmarks.common import Home, new_home, show
from lumen_etl.chain.ranges import Span
from lumen_etl.cli.ports import unused_address
from lumen_etl.client import Client
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.sources.choice import Sources
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import open_database, scalar

_HISTORY, _STREAMS, _SUBSCRIPTIONS = 100, 200, 1000
_CLOSE_SECS = 5


class Writer:
    def __init__(self, pipeline: Pipeline, first: int) -> None:
        self._pipeline, self.next = pipeline, first

    def commit(self, count: int = 1) -> float:
        """As the follower does. Returns the seconds taken."""
        scope, connection, started = (
            Scope(Span(self.next, self.next + count - 1)),
            self._pipeline.prepare_database(),
            time.time(),
        )
        self._pipeline.run(Job(scope, self._pipeline.catalog.everything))
        seconds, self.next = time.time() - started, self.next + count
        record_wanted(connection, scope, with_state=True)
        progress.record_follower(connection, self.next)
        return seconds

    def paced(self, count: int) -> float:
        """The median of that many ledgers, in ms."""
        times = []
        for _ in range(count):
            time.sleep(0.5)
            times.append(self.commit())
        return statistics.median(times) * 1000


class Peers:
    """A receiver and the readers of streams, on one thread."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []
        self.streamed = 0
        self.address = unused_address()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._start(self._receive()).result()

    def _start(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _receive(self) -> None:
        async def answer(request: web.BaseRequest) -> web.Response:
            await request.read()
            self.arrivals.append(time.time())
            return web.Response()

        await self._loop.create_server(web.Server(answer, access_log=None), *self.address.split(":"))

    async def _read(self, url: httpx.URL, path: str) -> None:
        reader, writer = await asyncio.open_connection(url.host, url.port)
        with closing(writer):
            writer.write(f"GET {path}/stream HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert b" 200 " in await reader.readline()
            while chunk := await reader.read(1 << 20):
                self.streamed += chunk.count(b"\ndata: ")

    @contextmanager
    def streams(self, url: httpx.URL, paths: list[str]) -> Iterator[None]:
        readers = [self._start(self._read(url, path)) for path in paths]
        time.sleep(2)
        yield
        assert all(reader.cancel() for reader in readers), "a stream ended"


def time_streams(home: Home, api: httpx.Client, writer: Writer, peers: Peers, paths: list[str], key: str) -> None:
    def rate() -> float:
        (commit := threading.Timer(1, writer.commit)).start()
        result = load(home.folder, api.base_url, paths, key, _CLOSE_SECS)[0]
        commit.join()
        return result

    rate()
    without, beside = [], []
    for _ in range(3):
        without.append(rate())
        with peers.streams(api.base_url, list(itertools.islice(itertools.cycle(paths), _STREAMS))):
            beside.append(rate())
        writer.commit()  # The server notices that they have gone.
        time.sleep(1)
    one, other = statistics.median(without), statistics.median(beside)
    show("requests/s, with a ledger every 5 s", f"{one:,.0f}")
    show(f"beside {_STREAMS} streams", f"{other:,.0f}, {1 - other / one:.0%} fewer; {peers.streamed:,} events streamed")


def time_webhooks(client: Client, writer: Writer, peers: Peers, pipeline: Pipeline, first: int) -> None:
    url, connection = f"http://{peers.address}/", pipeline.connection
    hook = client.create_webhook(url, since=str(first))
    expected = scalar(connection, "select count(*) from events where ledger >= %s", [first])
    started = time.time()
    while len(peers.arrivals) < expected:
        time.sleep(0.1)
    show(
        "deliveries to one subscription", f"{expected / (peers.arrivals[-1] - started):,.0f} a second, of {expected:,}"
    )

    delays = []
    for _ in range(15):
        time.sleep(1)
        seen = len(peers.arrivals)
        writer.commit()
        committed = scalar(connection, "select advanced_at from lumen.progress").timestamp()
        while len(peers.arrivals) == seen:
            time.sleep(0.01)
        delays.append((peers.arrivals[seen] - committed) * 1000)
    show("from commit to first attempt", f"median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms")
    client.delete_webhook(hook["id"])

    alone = writer.paced(15)
    recipients = "select to_addr from transfers where to_addr is not null group by 1 order by md5(to_addr) limit %s"
    for (address,) in connection.execute(recipients, [_SUBSCRIPTIONS]).fetchall():
        client.create_webhook(url, kind="table", table="transfers", filter={"to_addr": address})
    time.sleep(2)
    seen, beside = len(peers.arrivals), writer.paced(15)
    show("writing a ledger, with no subscriptions", f"median {alone:.0f} ms")
    show(f"with {len(client.webhooks()):,}", f"median {beside:.0f} ms; {len(peers.arrivals) - seen:,} deliveries")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    lake = str(parser.parse_args().lake.resolve())
    with new_home() as home:
        home.variables["WEBHOOK_ALLOW_PRIVATE_TARGETS"] = "loopback"
        settings = Settings(_env_file=None, lumen_home=home.folder, database_url="", lake_url=lake)
        sources, peers = Sources(settings), Peers()
        with (
            open_database(settings, sources.network) as database,
            closing(Pipeline(settings, database, load_catalog(), sources)) as pipeline,
            home.api() as api,
        ):
            extent = sources.extent()
            assert extent
            (writer := Writer(pipeline, extent.first)).commit(_HISTORY)
            key = api_keys.create(pipeline.connection, "benchmark", rate_limit_per_min=0)[0]
            time_streams(home, api, writer, peers, busy_paths(pipeline.connection), key)
            with home.running("dispatch"), Client(str(api.base_url), key) as client:
                time.sleep(3)
                time_webhooks(client, writer, peers, pipeline, writer.next - _HISTORY // 3)


if __name__ == "__main__":
    main()
