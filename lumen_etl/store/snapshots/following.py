"""Asks for the ledgers between a snapshot's checkpoint and the follower, so that coverage runs unbroken from it.

The *follower* is the process that stores new ledgers as they close. A *wanted* ledger is one that the database should
hold, and is filled like any gap.
"""

from collections.abc import Collection

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.chosen import read_chosen
from lumen_etl.store.coverage.followed import read_followed_contracts
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.groups import contracts_of, keys_of, keys_within
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.records import UNVERSIONED, read_pruned
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import CHANGES, EVENTS


def want_ledgers_since(connection: Connection, checkpoint: int, contracts: frozenset[str], *, with_state: bool) -> None:
    """Wants the ledgers from a new snapshot of these contracts to the newest that the database has passed.

    Once a follower has run, only its contracts are wanted, and storage changes only if it reads them. Until then,
    `with_state` says whether they are. If the newest ledger is wanted only of some tables, so are these.
    """
    state = read_progress(connection)
    last = state.follower_next - 1 if state.follower_next else state.last_ledger or 0
    only = list(read_chosen(connection, Span(last, last)))
    if not state.follower_next:
        _want(connection, Span(checkpoint + 1, last), contracts, only, with_state=with_state)
        return
    query = "select bool_or(table_name = %s) from lumen.wanted where ledgers @> %s::int4"
    reads_state = scalar(connection, query, [CHANGES.name, last])
    if (shared := _common(contracts, read_followed_contracts(connection))) is not None:
        _want(
            connection,
            Span(checkpoint + 1, last),
            shared,
            only,
            with_state=with_state if reads_state is None else reads_state,
        )


def want_ledgers_before(
    connection: Connection, start: int, followed: frozenset[str], *, with_state: bool, only: Collection[str] = ()
) -> None:
    """Wants the ledgers from the snapshots that were taken before any follower ran, up to the follower's `start`."""
    query = "select ledger, array_agg(distinct contract_id) from lumen.snapshots where seeding = 'whole' group by 1"
    for checkpoint, contracts in connection.execute(query).fetchall():
        seeded = frozenset() if EVERY_CONTRACT in contracts else frozenset(filter(None, contracts))
        if any(contracts) and (shared := _common(seeded, followed)) is not None:
            _want(connection, Span(checkpoint + 1, start - 1), shared, only, with_state=with_state)


def _common(one: frozenset[str], other: frozenset[str]) -> frozenset[str] | None:
    """Returns the contracts in both sets, where an empty set means every contract. Returns None if there are none."""
    if not (one and other):
        return one or other
    return contracts_of(key for whole in keys_of(other) for key in keys_within(whole, one)) or None


def _want(
    connection: Connection, span: Span, contracts: frozenset[str], only: Collection[str], *, with_state: bool
) -> None:
    """Wants the span, except for the ledgers that were stored and that retention has since dropped."""
    tables = only or [CHANGES.name if with_state else EVENTS.name]
    unpruned = (Ranges([span]) - read_pruned(connection, name).current(UNVERSIONED, contracts) for name in tables)
    for part in Ranges.union(unpruned):
        record_wanted(connection, Scope(part, contracts), with_state=with_state, only=only)
