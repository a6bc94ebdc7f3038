"""Measures an extract: its size, how fast it is written, and how fast one rare contract loads from it over HTTP.

python -m benchmarks.extract LAKE
"""

import argparse
import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import polars as pl

from benchmarks.common import new_home, show
from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.export import parts
from lumen_etl.pipeline.export.extracts import PART_LEDGERS, ExtractWriter
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import open_database

_LEDGERS_WITH_ROWS, _LONG_LEDGERS = 14, 50_000


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, list[int]]]:
    """Serves the folder on loopback, with ranges. Yields its URL, and the size of each reply so far."""
    sizes: list[int] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            path, wanted = folder / self.path[1:], self.headers["range"]
            first, last = map(int, wanted[6:].split("-")) if wanted else (0, path.stat().st_size - 1)
            sizes.append(last - first + 1)
            self.send_response_only(206 if wanted else 200)
            self.send_header("content-length", str(last - first + 1))
            self.end_headers()
            with path.open("rb") as file:
                file.seek(first)
                self.wfile.write(file.read(last - first + 1))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sizes
        server.shutdown()


def load_seconds(settings: Settings, scope: Scope) -> float:
    """Returns how long the scope takes to load into a new database, after its first ledger has warmed things up."""
    sources = Sources(settings)
    with (
        open_database(settings, sources.network) as database,
        closing(Pipeline(settings, database, load_catalog(), sources)) as pipeline,
    ):
        first, last = scope.span
        for span in (Span(first, first), Span(first + 1, last)):
            started = time.perf_counter()
            pipeline.run(Job(Scope(span, scope.contracts), pipeline.catalog.everything, True))
        return time.perf_counter() - started


def write_long_extract(sources: Sources, first: int, folder: Path, ledgers: int) -> Span:
    """Writes a long extract quickly, and returns its ledgers. Each part has a few real ledgers' rows, and no others."""
    assert sources.lake
    sample = parts.decode(list(sources.lake.read(Scope(Span(first, first + _LEDGERS_WITH_ROWS - 1)))))
    writer, span = ExtractWriter(str(folder), sources), Span(first, first + ledgers - 1)

    def hash_of(ledger: int) -> bytes:
        return hashlib.sha256(str(ledger).encode()).digest()

    for part in span.split(PART_LEDGERS):
        numbers = range(part.first, part.last + 1)
        headers = [Header(n, 5 * n, hash_of(n), hash_of(n - 1), sample.headers[0].protocol) for n in numbers]
        frames = {
            name: rows.with_columns(pl.col("ledger") + part.first - first) for name, rows in sample.frames.items()
        }
        closed_at = (pl.col("ledger").cast(pl.Int64) * 5_000_000).cast(pl.Datetime("us", "UTC"))
        frames["ledgers"] = (
            frames["ledgers"][[0] * part.size]
            .with_columns(ledger=pl.Series(numbers, dtype=pl.Int32), hash=pl.Series(hash_of(n).hex() for n in numbers))
            .with_columns(closed_at=closed_at)
        )
        frames |= {
            name: rows.with_columns(ledger_closed_at=closed_at) for name, rows in frames.items() if name != "wasm"
        }
        writer.publish(parts.write_part(writer.objects, writer.network, "lake", [DecodedLedgers(headers, frames, ())]))
    return span


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--backfill", type=int, default=1000, help="how many ledgers to load from the lake")
    options = parser.parse_args()
    lake = options.lake.resolve()
    span = Lake(str(lake)).extent()
    assert span
    with new_home() as home:

        def settings(name: str, **source: str) -> Settings:
            return Settings(_env_file=None, lumen_home=home.folder / name, database_url="", **source)

        sources, out = Sources(settings("", lake_url=str(lake))), home.folder / "extract"
        ExtractWriter(str(home.folder / "warm-up"), sources).extend(Span(span.first, span.first))
        started, cpu = time.perf_counter(), time.process_time()
        ExtractWriter(str(out), sources).extend(span)
        rate, cpu = span.size / (time.perf_counter() - started), time.process_time() - cpu
        show("extract, ledgers a second", f"{rate:,.0f} ({1000 * cpu / span.size:.1f} ms of CPU each)")
        show("extract, share of the lake's size", f"{size_of(out) / size_of(lake):.1%}")
        events = pl.read_parquet(out / "events", columns=["contract_id"])["contract_id"]
        records = size_of(out / "events") + size_of(out / "storage_changes")
        show("events and storage changes, bytes an event", f"{records / len(events):.1f}")

        if ledgers := min(options.backfill, span.size):
            scope = Scope(Span(span.first, span.first + ledgers - 1))
            backfill_rate = (ledgers - 1) / load_seconds(settings("whole", lake_url=str(lake)), scope)
            show("backfill from the lake, ledgers a second", f"{backfill_rate:,.0f}")
            show("extract's rate, as a multiple of the backfill's", f"{rate / backfill_rate:.1f}")

        called = pl.read_parquet(out / "calls", columns=["contract_id"])["contract_id"].unique().implode()
        rare, count = events.filter(events.is_in(called)).value_counts().sort("count", "contract_id").row(0)
        show("the rarest called contract's events", f"{count:,} in {span.size:,} ledgers")
        scope = Scope(span, frozenset([rare]))
        with serving(out) as (url, sizes):
            extract, started = Extract(url), time.perf_counter()
            list(extract.read(scope))
            show("it, read over HTTP, ledgers a second", f"{span.size / (time.perf_counter() - started):,.0f}")
            show("it, share of the bytes fetched", f"{sum(sizes) / size_of(out):.2%} in {len(sizes)} requests")
            seconds = load_seconds(settings("rare", extract_url=url), scope)
            show("it, into PostgreSQL, ledgers a second", f"{span.size / seconds:,.0f} ({seconds:.2f} s)")

        # A short range mostly measures the cost of starting a segment.
        long_span = write_long_extract(sources, span.first, home.folder / "long", _LONG_LEDGERS)
        with serving(home.folder / "long") as (url, _):
            seconds = load_seconds(settings("sparse", extract_url=url), Scope(long_span, scope.contracts))
            show(f"it, from {_LONG_LEDGERS:,} thinned ledgers, ledgers a second", f"{_LONG_LEDGERS / seconds:,.0f}")


if __name__ == "__main__":
    main()
