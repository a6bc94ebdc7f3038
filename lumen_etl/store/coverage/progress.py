"""Keeps running totals in `lumen.progress` and `lumen.counters`, so that health checks and metrics never count rows."""

from collections.abc import Mapping
from dataclasses import dataclass

from lumen_etl.store.postgres.database import Connection

CHANGES_CHANNEL = "lumen_changes"  # `store.publishing` notifies this channel when it raises the revision.
TABLE_FAILURES = "table_failures:"  # A table's name is appended to this to name its counter of failures.


@dataclass(frozen=True)
class IndexerProgress:
    """How far indexing has come. A field is None until there is something to put in it."""

    last_ledger: int | None
    """The newest ledger that has been written."""
    chain_tip: int | None
    seconds_since_advance: int | None
    """The time since ledgers were last written."""
    seconds_since_close: int | None
    """The time since `last_ledger` closed on the network."""
    events_stored: int
    events_ingested: int
    """All events ever written, including those since replaced or dropped."""
    errors: int
    follower_next: int | None
    """The next ledger that the follower will read."""
    retention_floor: int
    """The ledger below which retention has dropped rows, or 0."""
    revision: int
    """It rises whenever coverage, the wanted ledgers, a declaration or what is known of a contract changes."""

    @property
    def lag(self) -> int:
        """The number of ledgers by which the database is behind the chain's tip."""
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
    """Updates the totals after a write. `events_gained` is `events_written` less the events that those replaced."""
    connection.execute(
        """update lumen.progress set last_ledger = greatest(last_ledger, %(last)s),
               chain_tip = greatest(chain_tip, %(last)s), advanced_at = clock_timestamp(),
               events_ingested = events_ingested + %(written)s, events_stored = events_stored + %(gained)s""",
        {"last": last_ledger, "written": events_written, "gained": events_gained},
    )


def record_tip(connection: Connection, tip: int) -> None:
    """Records the newest ledger that a source has, unless a newer one is recorded."""
    connection.execute("update lumen.progress set chain_tip = greatest(chain_tip, %s)", [tip])


def record_follower(connection: Connection, next_ledger: int) -> None:
    """Records the next ledger that the follower will read."""
    connection.execute("update lumen.progress set follower_next = %s", [next_ledger])


def record_following(connection: Connection, tip: int) -> None:
    """Records the tip at which following first began, where history ends and live ledgers begin. It is set once."""
    connection.execute("update lumen.progress set followed_from = coalesce(followed_from, %s)", [tip])


def record_error(connection: Connection) -> None:
    connection.execute("update lumen.progress set errors = errors + 1")


def add_counts(connection: Connection, counts: Mapping[str, int]) -> None:
    """Adds to the named counters, which the metrics report."""
    if names := sorted(name for name, count in counts.items() if count):
        connection.execute(
            """insert into lumen.counters as stored select * from unnest(%s::text[], %s::int8[])
               on conflict (name) do update set value = stored.value + excluded.value""",
            [names, [counts[name] for name in names]],
        )


def read_counts(connection: Connection) -> dict[str, int]:
    return dict(connection.execute("select name, value from lumen.counters").fetchall())
