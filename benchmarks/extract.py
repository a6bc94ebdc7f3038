"""Measures an extract: its size, how fast it is written, and how fast one rare contract loads from it over HTTP.

It also compares the disk that `--table swaps` takes with that of a full backfill.

python -m benchmarks.extract LAKE
"""

import argparse
import hashlib
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks.common import Home, new_home, show
from benchmarks.web_folder import serving
from lumen_etl.chain.headers import Header
from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.export import parts
from lumen_etl.pipeline.export.extracts import PART_LEDGERS, ExtractWriter
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.table_choice import job_for
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import open_database, scalar

_THIN_LEDGERS = 100
_MATERIALIZED_PARTITIONS = """select count(distinct partition) from lumen_dagster.event_logs
                              where asset_key = '["swaps"]' and dagster_event_type = 'ASSET_MATERIALIZATION'"""


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Loaded(NamedTuple):
    rate: float
    """Ledgers a second."""
    bytes: int
    """The growth of the database."""
    cpu_secs: float
    """The CPU time of this process for each 1,000 ledgers, without PostgreSQL's."""


def settings_in(home: Home, name: str, **options: str) -> Settings:
    return Settings(_env_file=None, lumen_home=home.folder / name, database_url="", **options)


def load(settings: Settings, scope: Scope, warm_up_ledgers: int) -> Loaded:
    """Loads the scope into a new database. Its first ledgers warm things up, and do not count for the rate."""
    sources, (first, last) = Sources(settings), scope.span
    size = "select pg_database_size(current_database())"
    with (
        open_database(settings, sources.network) as database,
        closing(Pipeline(settings, database, load_catalog(), sources)) as pipeline,
    ):
        empty = scalar(pipeline.prepare_database(), size)
        for span in (Span(first, first + warm_up_ledgers - 1), Span(first + warm_up_ledgers, last)):
            job = job_for(pipeline.catalog, sources, Scope(span, scope.contracts), settings.tables)
            started, cpu = time.perf_counter(), time.process_time()
            assert not pipeline.run(job).problems
        rate, cpu = span.size / (time.perf_counter() - started), time.process_time() - cpu
        return Loaded(rate, scalar(pipeline.connection, size) - empty, 1000 * cpu / span.size)


def write_repeated(sources: Sources, folder: Path, span: Span, sample: DecodedLedgers, period: int) -> None:
    """Writes a long extract quickly. Every `period` ledgers, it has the sample's rows again."""
    writer, first = ExtractWriter(str(folder), sources), sample.headers[0].sequence
    closed_at = (pl.col("ledger").cast(pl.Int64) * 5_000_000).cast(pl.Datetime("us", "UTC"))

    def hash_of(ledger: int) -> bytes:
        return hashlib.sha256(str(ledger).encode()).digest()

    for part in span.split(PART_LEDGERS):
        numbers = range(part.first, part.last + 1)
        headers = [Header(n, 5 * n, hash_of(n), hash_of(n - 1), sample.headers[0].protocol) for n in numbers]
        frames = {
            name: pl.concat(rows.with_columns(pl.col("ledger") + start - first) for start in numbers[::period])
            for name, rows in sample.frames.items()
        }
        frames["ledgers"] = (
            frames["ledgers"][[0] * part.size]
            .with_columns(ledger=pl.Series(numbers, dtype=pl.Int32), hash=pl.Series(hash_of(n).hex() for n in numbers))
            .with_columns(closed_at=closed_at)
        )
        frames |= {
            name: rows.with_columns(ledger_closed_at=closed_at) for name, rows in frames.items() if name != "wasm"
        }
        writer.publish(parts.write_part(writer.objects, writer.network, "lake", [DecodedLedgers(headers, frames, ())]))


def with_transactions(sample: DecodedLedgers, condition: pl.Expr) -> DecodedLedgers:
    """Returns the sample with only the rows whose transaction meets the condition."""
    frames = {
        name: rows if name in ("ledgers", "wasm") else rows.filter(condition) for name, rows in sample.frames.items()
    }
    return DecodedLedgers(sample.headers, frames, ())


def measure_writing(home: Home, lake: Path, ledgers: int) -> None:
    """Shows the extract's size and rate, and those of backfills with every table and with `swaps` alone."""
    sources, out = Sources(settings_in(home, "", lake_url=str(lake))), home.folder / "extract"
    assert sources.lake
    span = sources.lake.extent()
    assert span
    ExtractWriter(str(home.folder / "warm-up"), sources).extend(Span(span.first, span.first))
    started, cpu = time.perf_counter(), time.process_time()
    ExtractWriter(str(out), sources).extend(span)
    rate, cpu = span.size / (time.perf_counter() - started), time.process_time() - cpu
    show("extract, ledgers a second", f"{rate:,.0f} ({1000 * cpu / span.size:.1f} ms of CPU each)")
    show("extract, share of the lake's size", f"{size_of(out) / size_of(lake):.1%}")
    events = len(pl.read_parquet(out / "events", columns=["ledger"]))
    records = size_of(out / "events") + size_of(out / "storage_changes")
    show("events and storage changes, bytes an event", f"{records / events:.1f}")

    scope = Scope(Span(span.first, min(span.last, span.first + ledgers - 1)))
    whole = load(settings_in(home, "whole", lake_url=str(lake)), scope, 1)
    show("backfill from the lake, ledgers a second", f"{whole.rate:,.0f} ({whole.bytes / 1e6:,.0f} MB)")
    show("extract's rate, as a multiple of the backfill's", f"{rate / whole.rate:.1f}")
    swaps = load(settings_in(home, "swaps", lake_url=str(lake), tables="swaps"), scope, 1)
    show("--table swaps from the lake, ledgers a second", f"{swaps.rate:,.0f} ({swaps.bytes / 1e6:,.1f} MB)")
    show("--table swaps, share of the backfill's disk", f"{swaps.bytes / whole.bytes:.2%}")


def measure_rare_contract(home: Home, lake: Path, ledgers: int, partitions: int) -> None:
    """Shows how fast one rare contract loads over HTTP: from full parts, and as a command over thin partitions."""
    sources = Sources(settings_in(home, "", lake_url=str(lake)))
    assert sources.lake
    first = (sources.lake.extent() or Span(0, 0)).first
    sample = parts.decode(list(sources.lake.read(Scope(Span(first, first + PART_LEDGERS - 1)))))
    events, called = sample.frames["events"]["contract_id"], sample.frames["calls"]["contract_id"].unique().implode()
    rare = events.filter(events.is_in(called)).value_counts().sort("count", "contract_id")[0, 0]
    # A stretched lake repeats its ledgers, so all but the contract's first transaction are left out to make it rare.
    own = sample.frames["transactions"].filter(pl.col("contracts").list.contains(rare))
    is_first = (pl.col("tx_hash") == own["tx_hash"][0]) & (pl.col("ledger") == own["ledger"][0])
    is_other = ~pl.col("tx_hash").is_in(own["tx_hash"].implode()).fill_null(False) & (pl.col("contract_id") != rare)

    if ledgers:
        span, folder = Span(first, first + PART_LEDGERS + ledgers - 1), home.folder / "long"
        write_repeated(sources, folder, span, with_transactions(sample, is_first | is_other), PART_LEDGERS)
        with serving(folder) as (url, sent):
            loaded = load(settings_in(home, "rare", extract_url=url), Scope(span, frozenset([rare])), PART_LEDGERS)
        show("a contract with one call in 1,000 ledgers, ledgers a second", f"{loaded.rate:,.0f}")
        show("it, CPU for 1,000 ledgers, without PostgreSQL's", f"{1000 * loaded.cpu_secs:.0f} ms")
        show("it, share of the bytes fetched", f"{sent.bytes / size_of(folder):.2%} in {sent.replies:,} requests")
    if partitions:
        span, folder = Span(first, first + partitions * _THIN_LEDGERS - 1), home.folder / "thin"
        write_repeated(sources, folder, span, with_transactions(sample, is_first), _THIN_LEDGERS)
        with serving(folder) as (url, _):
            options = "--extract", url, "--from", span.first, "--to", span.last, "--contract", rare
            seconds, _ = home.time("backfill", *options, partition_ledgers=_THIN_LEDGERS)
        show(f"it, with a call in each of {partitions:,} partitions, whole command", f"{seconds:,.0f} s")
        with home.connection() as connection:
            runs = scalar(connection, "select count(*) from lumen_dagster.runs")
            reported = scalar(connection, _MATERIALIZED_PARTITIONS)
        show("it, in Dagster", f"{runs:,} runs, {reported:,} partitions of swaps materialized")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path, help="a stretched lake of at least 1,000 ledgers, from a multiple of 1,000")
    parser.add_argument("--backfill", type=int, default=1000, help="how many ledgers to load from the lake; 0 skips")
    parser.add_argument("--rare", type=int, default=29_000, help="how many ledgers to load a rare contract from")
    parser.add_argument("--partitions", type=int, default=1500, help="how many thin partitions to backfill")
    options = parser.parse_args()
    with new_home() as home:
        if options.backfill:
            measure_writing(home, options.lake.resolve(), options.backfill)
        if options.rare or options.partitions:
            measure_rare_contract(home, options.lake.resolve(), options.rare, options.partitions)


if __name__ == "__main__":
    main()
