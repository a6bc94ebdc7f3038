"""What rollups add to a backfill and to a ledger at the tip, and how fast a year of them is read.

python -m benchmarks.rollups LAKE [--ledgers 1000] [--runs 2] [--only backfill|tip|year]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.common import Home, new_database, new_home, show
from lumen_etl.chain.ranges import Span
from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job
from lumen_etl.pipeline.plugins.catalog import Catalog, load_catalog
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.lake import Lake
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import Connection, connect, open_database, scalar
from lumen_etl.store.rollups import statements
from lumen_etl.store.rollups.aggregation import as_json
from lumen_etl.testing import contract
from lumen_plugins.pairs import in_order

SEGMENTS, MINUTES, POOLS, HOLDERS = 1_500, 525_600, 10, 1_000_000
YEAR_START = datetime(2025, 1, 1, tzinfo=UTC)
TOKENS = sorted(contract(name) for name in ("base", "quote"))


class WithoutRollups(Catalog):
    """The installed tables, less every rollup and what is built on them."""

    def configured(self, settings: Settings) -> Catalog:
        catalog = super().configured(settings)
        catalog.rollups.clear()
        catalog.views.clear()
        return catalog


@contextmanager
def pipeline_on(url: str, lake: Path, *, with_rollups: bool) -> Iterator[Pipeline]:
    settings = Settings(_env_file=None, database_url=url, lake_url=str(lake))
    sources, catalog = Sources(settings), load_catalog()
    if not with_rollups:
        catalog.__class__ = WithoutRollups
    with open_database(settings, sources.network) as db, closing(Pipeline(settings, db, catalog, sources)) as pipeline:
        yield pipeline


def store(pipeline: Pipeline, span: Span) -> None:
    record_wanted(pipeline.prepare_database(), Scope(span), with_state=True)
    assert not pipeline.run(Job(Scope(span), pipeline.catalog.everything)).problems


def cpu_seconds(cluster: Cluster) -> float:
    """Returns the CPU time of this process, of the PostgreSQL server, and of its processes past and present."""
    server = next(cluster.folder.rglob("postmaster.pid")).read_text().split()[0]
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if server in (path.parent.name, fields[1]):
            ticks += sum(map(int, fields[11:15]))
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def measured(cluster: Cluster, work: Callable[[], None]) -> tuple[float, float]:
    """Returns the seconds that the work took, and the seconds of CPU."""
    cpu, started = cpu_seconds(cluster), time.perf_counter()
    work()
    return time.perf_counter() - started, cpu_seconds(cluster) - cpu


def backfill(cluster: Cluster, lake: Path, span: Span, runs: int) -> None:
    """Backfills into new databases, with and without rollups in turn, after a short run that loads the kernels."""
    with pipeline_on(new_database(cluster, "warm"), lake, with_rollups=True) as pipeline:
        store(pipeline, Span(span.first, span.first + 30))
    times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for run in range(2 * runs):
        with_rollups = run % 4 in (1, 2)
        with pipeline_on(url := new_database(cluster, "backfill"), lake, with_rollups=with_rollups) as pipeline:
            pipeline.prepare_database()
            times[with_rollups].append(measured(cluster, partial(store, pipeline, span)))
        with connect(url) as connection:
            size = scalar(connection, "select pg_database_size(current_database()) / 1e6")
        wall, cpu = times[with_rollups][-1]
        show(f"backfill {'with' if with_rollups else 'without'}", f"{wall:.1f} s, {cpu:.1f} s of CPU, {size:.0f} MB")
        with connect(cluster.url("postgres")) as connection:
            connection.execute("drop database backfill with (force)")
    for name, index in (("time", 0), ("CPU", 1)):
        without, with_them = (statistics.median(run[index] for run in times[each]) for each in (False, True))
        show(f"rollups add to a backfill's {name}", f"{with_them / without - 1:.1%}")


def tip(cluster: Cluster, lake: Path, first: int) -> None:
    """Writes single ledgers as the follower does, to a database with rollups and to one without, in turn."""
    with ExitStack() as stack:
        pipelines = [
            stack.enter_context(pipeline_on(new_database(cluster, f"tip_{each}".lower()), lake, with_rollups=each))
            for each in (False, True)
        ]
        for pipeline in pipelines:
            store(pipeline, Span(first, first + 19))
            pipeline.is_following = True
        ledgers = [Span(ledger, ledger) for ledger in range(first + 20, first + 130)]
        times = [[measured(cluster, partial(store, each, span)) for each in pipelines] for span in ledgers][10:]
    added_time = statistics.median(with_them[0] - without[0] for without, with_them in times)
    added_cpu = statistics.mean(with_them[1] - without[1] for without, with_them in times)
    show("a ledger at the tip, without rollups", f"{statistics.median(pair[0][0] for pair in times) * 1000:.0f} ms")
    show("rollups add to it", f"{added_time * 1000:.1f} ms, {added_cpu * 1000:.1f} ms of CPU")


def rows_of_a_year() -> pl.DataFrame:
    """Returns a row for each minute, with the columns of a transfer, a trade and an event."""
    minute = pl.int_range(MINUTES, dtype=pl.Int64)
    return pl.select(
        ledger=(minute * SEGMENTS * 10_000 // MINUTES).cast(pl.Int32),
        position=minute,
        ledger_closed_at=(pl.lit(YEAR_START) + pl.duration(minutes=minute)).cast(wire.TIMESTAMP),
        tx_hash=pl.lit(bytes(32)),
        contract_id=pl.lit(TOKENS[0]),
        kind=pl.lit("transfer"),
        event_name=pl.lit("transfer"),
        amount=10**9 + minute,
        sell_token=pl.lit(TOKENS[0]),
        buy_token=pl.lit(TOKENS[1]),
        sell_amount=10**9 + minute,
        buy_amount=10**9 + minute % 1_000,
    )


def add_pools_and_holders(connection: Connection) -> None:
    """Gives the pair verified pools that each traded in every hour, and makes its first token one with many holders."""
    pools = f"(select 'pool ' || n as pool from generate_series(1, {POOLS}) as n) as pools"
    origin = "digest, ledger, position, ledger_closed_at, contract_id"
    for suffix, condition in (("", "extract(minute from bucket) = 0"), (":coarse", "true")):
        source, target = (f'lumen_rows."{name}_candles{suffix}"' for name in ("trade", "swap"))
        described = connection.execute(f"table {source} limit 0").description or ()
        columns = ", ".join(f'"{column.name}"' for column in described if column.name != "contract_id")
        connection.execute(
            f"""insert into {target} (contract_id, {columns})
                select pool, {columns} from {source}, {pools} where {condition}"""
        )
    connection.execute(f"insert into lumen_rows.pools ({origin}, pool) select 0, 1, 0, now(), '', pool from {pools}")
    for token in TOKENS:
        connection.execute(
            f"insert into lumen_rows.tokens ({origin}, name, decimals) values (0, 1, 0, now(), %s, '', 7)", [token]
        )
    connection.execute(
        f"""insert into lumen_rows.balances ({origin}, holder, amount, change_type)
            select 0, 1, n, now(), %s, lpad(n::text, 56), n, 'created' from generate_series(1, {HOLDERS}) as n""",
        [TOKENS[0]],
    )
    connection.execute("analyze")


def year(home: Home, cluster: Cluster, lake: Path, first: int) -> None:
    """Counts a made-up year into the rollups alone, as 1,500 writes of a segment each, and reads it over HTTP."""
    rows, url = rows_of_a_year(), new_database(cluster, "year")
    with pipeline_on(url, lake, with_rollups=True) as pipeline:
        store(pipeline, Span(first, first))
        for rollup in pipeline.catalog.rollups.values():
            if rollup.source.name in ("events", "transfers", "trades"):
                absent = {c.name: pl.lit(None, wire.polars_type(c.kind)) for c in rollup.source.columns}
                filled = rows.with_columns(**{name: null for name, null in absent.items() if name not in rows})
                add = statements.add_parts(rollup.spec, statements.sent_parts(rollup.spec))
                for (segment,), part in filled.group_by(pl.col("ledger") // 10_000 * 10_000, maintain_order=True):
                    parts = as_json(rollup.count({rollup.source.name: part}))
                    pipeline.connection.execute(add, {"parts": parts, "segment": segment})
        add_pools_and_holders(pipeline.connection)
    last_day = (YEAR_START + timedelta(days=364)).date()
    base, quote = in_order(*TOKENS)
    candles = f"/tokens/{TOKENS[0]}/candles?quote={TOKENS[1]}"
    paths = {
        "a year of token_stats": f"/tables/token_stats?contract_id={TOKENS[0]}&limit=365",
        "a year of a token's days": f"/tokens/{TOKENS[0]}/stats",
        f"a year of daily candles, with {POOLS} pools": f"{candles}&resolution=1d&limit=365",
        "200 candles of five minutes": f"{candles}&resolution=5m",
        "a page of the view `candles`": f"/tables/candles?base_token={base}&quote_token={quote}&order=desc",
        f"a token's price, beside {HOLDERS:,} partial balances": f"/tokens/{TOKENS[0]}?quote={TOKENS[1]}",
        "a year of a contract's stats": f"/contracts/{TOKENS[0]}/stats?group_by=event_name",
    }
    with home.api(database_url=url) as api:
        for name, path in paths.items():
            replies = [api.get(path, timeout=60).raise_for_status() for _ in range(30)]
            assert str(last_day) in replies[0].text, f"{name} lacks its last day"
            show(name, f"{statistics.median(reply.elapsed.total_seconds() for reply in replies) * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    parser.add_argument("--ledgers", type=int, default=1_000)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--only", choices=["backfill", "tip", "year"])
    options = parser.parse_args()
    lake = options.lake.resolve()
    extent = Lake(str(lake)).extent()
    assert extent, "the lake is empty"
    with new_home() as home, (cluster := Cluster(home.folder)).running():
        if options.only in (None, "backfill"):
            backfill(cluster, lake, Span(extent.first, extent.first + options.ledgers - 1), options.runs)
        if options.only in (None, "tip"):
            tip(cluster, lake, extent.first)
        if options.only in (None, "year"):
            year(home, cluster, lake, extent.first)


if __name__ == "__main__":
    main()
