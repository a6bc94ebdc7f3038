"""Times the search for an absent value in the locators of 15, 150 and 1,500 full segments. Linux only.

python -m benchmarks.absent

The locators are made up, without their rows. A search reads one bucket, so only a few buckets are filled: enough that
each segment's row is on a page of its own, as it would be with all of them.
"""

import os
import statistics
import time

from benchmarks.common import Home, new_home, show
from lumen_etl.chain.ranges import Span
from lumen_etl.store.locators.directory_upkeep import update_directory
from lumen_etl.store.locators.locator_index import (
    BUCKET_BITS,
    FINGERPRINT_BITS,
    HASH_BITS,
    TRANSACTIONS,
    LocatorKey,
    locate,
)
from lumen_etl.store.postgres.cluster import Cluster
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.declarations import declare_tables
from lumen_etl.store.schema.tables import EVENTS

SEGMENT_LEDGERS, SEGMENT_COUNTS, BUCKETS = 10_000, (15, 150, 1500), 7
TRANSACTIONS_A_LEDGER = {"mainnet's traffic": 300, "ten times that": 3000}


def fill(connection: Connection, transactions_a_ledger: int) -> None:
    """Stores random fingerprints, none of which is 0. Entries are left out, since only a match fetches them."""
    declare_tables(connection, [EVENTS])
    connection.execute("truncate lumen.locators, lumen.locator_directory, lumen.locator_writes")
    connection.execute(
        """insert into lumen.locators select %s, bucket, segment * %s, fingerprints, ''
           from (select array_agg(random(1, %s::int4)) as fingerprints, segment
                 from generate_series(0, %s::int4) as segment, generate_series(1, %s::int4) group by 2) as made_up,
                generate_series(0, %s::int4) as bucket order by 3, 2""",
        [
            *(TRANSACTIONS, SEGMENT_LEDGERS, (1 << FINGERPRINT_BITS) - 1, max(SEGMENT_COUNTS) - 1),
            *(transactions_a_ledger * SEGMENT_LEDGERS >> BUCKET_BITS, BUCKETS - 1),
        ],
    )


def search_millis(connection: Connection, bucket: int, segments: int) -> float:
    key, started = LocatorKey(TRANSACTIONS, bucket << HASH_BITS - BUCKET_BITS), time.perf_counter()
    assert not list(locate(connection, [[key]], Span(0, segments * SEGMENT_LEDGERS - 1), SEGMENT_LEDGERS))
    return (time.perf_counter() - started) * 1000


def _restart_without_cache(cluster: Cluster) -> None:
    cluster.stop()
    for path in (cluster.folder / "data/base").glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cluster.ensure_running()


def measure(home: Home, cluster: Cluster, name: str) -> None:
    with home.connection() as connection:
        connection.execute("vacuum analyze")
    for segments in SEGMENT_COUNTS:
        _restart_without_cache(cluster)
        with home.connection() as connection:
            connection.execute("explain select from lumen.locator_directory, lumen.locator_writes")
            search_millis(connection, BUCKETS, segments)  # These two load the catalog, and read no locator.
            cold = search_millis(connection, 0, segments)
            warm = statistics.median(search_millis(connection, 0, segments) for _ in range(25))
        show(f"{name}, {segments:,} segments", f"{warm:.2f} ms from memory, {cold:.0f} ms from disk")


def main() -> None:
    with new_home() as home, (cluster := Cluster(home.folder)).running():
        for name, transactions in TRANSACTIONS_A_LEDGER.items():
            with home.connection() as connection:
                fill(connection, transactions)
            measure(home, cluster, f"{name}, no directory")
            with home.connection() as connection:
                started, groups = time.perf_counter(), len(list(update_directory(connection, SEGMENT_LEDGERS)))
                show(f"building {groups} groups of {BUCKETS} buckets", f"{time.perf_counter() - started:.1f} s")
            measure(home, cluster, f"{name}, directory")


if __name__ == "__main__":
    main()
