"""One row of running totals, so that health checks and metrics never count anything."""

from collections.abc import Mapping
from dataclasses import dataclass

from lumen_etl.store.postgres.database import Connection

CHANGES_CHANNEL = "lumen_changes"  # Notified when the revision rises.
TABLE_FAILURES = "table_failures:"  # With a table's name, a counter.


@dataclass(frozen=True)
class IndexerProgress:
    last_ledger: int | None
    chain_tip: int | None
    seconds_since_advance: int | None
    seconds_since_close: int | None
    events_stored: int
    events_ingested: int
    errors: int
    follower_next: int | None
    retention_floor: int
    revision: int
    """Rises whenever coverage, the wanted ranges, a declaration or what is known of a contract changes."""

    @property
    def lag(self) -> int:
        return max((self.chain_tip or 0) - (self.last_ledger or 0), 0)


def read_progress(connection: Connection) -> IndexerProgress:
    rows = connection.execute(
        """select last_ledger, chain_tip, extract(epoch from now() - advanced_at)::int8,
                  (select extract(epoch from now() - closed_at)::int8 from lumen.ledgers where sequence = last_ledger),
                  events_stored, events_ingested, errors, follower_next, retention_floor, revision
           from lumen.progress"""
    )
    return IndexerProgress(*rows.fetchall()[0])


def record_write(connection: Connection, last_ledger: int, events_written: int, events_gained: int) -> None:
    connection.execute(
        """update lumen.progress set last_ledger = greatest(last_ledger, %(last)s),
               chain_tip = greatest(chain_tip, %(last)s), advanced_at = clock_timestamp(),
               events_ingested = events_ingested + %(written)s, events_stored = events_stored + %(gained)s""",
        {"last": last_ledger, "written": events_written, "gained": events_gained},
    )


def record_tip(connection: Connection, tip: int) -> None:
    connection.execute("update lumen.progress set chain_tip = greatest(chain_tip, %s)", [tip])


def record_follower(connection: Connection, next_ledger: int) -> None:
    connection.execute("update lumen.progress set follower_next = %s", [next_ledger])


def record_following(connection: Connection, tip: int) -> None:
    """The first time, this tells where history ends and live ledgers begin."""
    connection.execute("update lumen.progress set followed_from = coalesce(followed_from, %s)", [tip])


def record_error(connection: Connection) -> None:
    connection.execute("update lumen.progress set errors = errors + 1")


def add_counts(connection: Connection, counts: Mapping[str, int]) -> None:
    if names := sorted(name for name, count in counts.items() if count):
        connection.execute(
            """insert into lumen.counters as held select * from unnest(%s::text[], %s::int8[])
               on conflict (name) do update set value = held.value + excluded.value""",
            [names, [counts[name] for name in names]],
        )


def read_counts(connection: Connection) -> dict[str, int]:
    return dict(connection.execute("select name, value from lumen.counters").fetchall())
