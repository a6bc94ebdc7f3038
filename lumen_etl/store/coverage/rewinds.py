"""Keeps `lumen.rewinds`, the log of changes to rows in ledgers that a reader may already have passed.

Each entry is a *rewind*, and sends such readers back. The id of the newest one is the *generation*, which a cursor
carries so that its reader is told of each rewind once.
"""

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from psycopg import sql

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Span
from lumen_etl.store.coverage.records import UNVERSIONED, read_pruned, to_ranges
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import TableSpec

_MAX_CONTRACTS_NAMED = 100


class RewindKind(StrEnum):
    """What a rewind says has changed. The value follows the table's name in `lumen.rewinds.table_name`."""

    ROWS = ""
    """The table's rows have changed, so every reader of them goes back."""
    COLUMN = "."
    """A column that is computed on reading has changed. Only readers that filter on it have missed rows and go back."""
    PRUNED = ":pruned"
    """New contracts gained rows in ledgers that retention has dropped for other contracts. A rollback there would
    delete rows that cannot be read again, so only webhooks are told, since they just add the rows."""


class RewindTarget(NamedTuple):
    """The table that a rewind is about, and the kind of change. Each reader looks only for the targets it needs."""

    table: str
    kind: RewindKind = RewindKind.ROWS
    column: str = ""
    """The column's name for the kind COLUMN, and otherwise empty."""

    @property
    def stored_name(self) -> str:
        """The text in `lumen.rewinds.table_name`, such as `events`, `events.enriched` or `events:pruned`."""
        return f"{self.table}{self.kind}{self.column}"

    @classmethod
    def parse(cls, stored_name: str) -> Self:
        """Reads a `stored_name`. That is unambiguous, because no table's name contains a dot or a colon."""
        for kind in (RewindKind.COLUMN, RewindKind.PRUNED):
            table, found, column = stored_name.partition(kind)
            if found:
                return cls(table, kind, column)
        return cls(stored_name)


ENRICHMENT = RewindTarget("events", RewindKind.COLUMN, "enriched")


class Rewind(NamedTuple):
    """A change to a target in the ledgers from `first` to `last`. By default it is a reset, which spans them all."""

    target: RewindTarget
    first: int = FIRST_LEDGER
    last: int = LAST_LEDGER
    contracts: list[str] | None = None
    """The contracts whose rows differ, or None if any contract's may."""

    @property
    def is_reset(self) -> bool:
        return (self.first, self.last) == (FIRST_LEDGER, LAST_LEDGER)

    def concerns(self, contracts: frozenset[str]) -> bool:
        """Returns whether the rewind can affect a reader of these contracts. An empty set means every contract."""
        return self.contracts is None or not contracts or not contracts.isdisjoint(self.contracts)


def record(connection: Connection, rewind: Rewind) -> None:
    """Logs a rewind. Call it under the publish lock, so that ids rise in the order of commits."""
    connection.execute(
        "insert into lumen.rewinds (table_name, ledger, last_ledger, contract_ids) values (%s, %s, %s, %s)",
        [rewind.target.stored_name, rewind.first, rewind.last, rewind.contracts],
    )


class WrittenRows(NamedTuple):
    """Says that a write gave a table rows of these contracts, from the span's first ledger to its last."""

    spec: TableSpec
    span: Span
    contracts: Collection[str]


def record_late_rows(connection: Connection, scope: Scope, tables: Sequence[WrittenRows]) -> None:
    """Rewinds the readers that passed the ledgers of these rows while their table had none of them.

    A reader passes missing ledgers only if they were given up on, or if later ones are stored. Call it under the
    publish lock, before recording the scope's coverage.
    """
    query = """select int4multirange(int4range(first, last + 1)) * (skipped + earlier) - stored
               from unnest(%b::text[], %b::text[], %b::int4[], %b::int4[])
                    with ordinality as new (name, skips, first, last, number),
                    lateral (select coalesce(range_agg(ledgers), '{}') as stored from lumen.coverage
                             where table_name = name) as coverage,
                    lateral (select coalesce(range_agg(ledgers), '{}') as skipped from lumen.skipped
                             where table_name = any(string_to_array(skips, ','))) as skipping,
                    int4multirange(int4range(0, coalesce(upper(stored), 0))) as earlier
               order by number"""
    fields = [(spec.name, ",".join([spec.name, *spec.skipped_with]), *span) for spec, span, _ in tables]
    found = connection.execute(query, list(map(list, zip(*fields, strict=True)))).fetchall() if fields else []
    for (spec, _, contracts), (passed,) in zip(tables, found, strict=True):
        if late := to_ranges(passed):
            pruned, named = read_pruned(connection, spec.name), contracts_to_name(contracts)
            added = (late & pruned.stored_for_any) - pruned.current(UNVERSIONED, scope.contracts)
            for kind, ledgers in ((RewindKind.ROWS, late - pruned.stored_for_any), (RewindKind.PRUNED, added)):
                for first, last in ledgers:
                    record(connection, Rewind(RewindTarget(spec.name, kind), first, last, named))


def record_listing(connection: Connection, listing: TableSpec, scope: Scope, declared: Iterable[TableSpec]) -> None:
    """Rewinds the readers that filter on whether a row's contract is listed in the latest table `listing`.

    It does so for the contracts that a write of this scope has listed there, over all the ledgers of their rows.
    """
    for spec in declared:
        for lookup in spec.lookups:
            if lookup.within == listing.name and lookup.by == "contract_id" and not spec.latest_of:
                query = sql.SQL(
                    """select min(first_ledger), max(last_ledger), array_agg(distinct contract_id) from lumen.summaries
                       where table_name = {} and contract_id in (select {} from {} where {})"""
                ).format(spec.name, sql.Identifier(lookup.key), physical(listing.name), scope.condition)
                first, last, contracts = connection.execute(query).fetchall()[0]
                if first:
                    target = RewindTarget(spec.name, RewindKind.COLUMN, lookup.name)
                    record(connection, Rewind(target, first, last, contracts_to_name(contracts)))


def contracts_to_name(contracts: Collection[str]) -> list[str] | None:
    """Returns the contracts for a rewind to name, or None, which stands for all, if they are too many."""
    return sorted(contracts) if len(contracts) <= _MAX_CONTRACTS_NAMED else None


def generation(connection: Connection) -> int:
    """Returns the id of the newest rewind, or 0."""
    return int(scalar(connection, "select coalesce(max(id), 0) from lumen.rewinds"))


def any_below(connection: Connection, after: int, ledger: int) -> bool:
    """Returns whether a rewind newer than generation `after` starts below `ledger`."""
    query = "select exists (select from lumen.rewinds where id > %s and ledger < %s)"
    return bool(scalar(connection, query, [after, ledger]))


def between(connection: Connection, after: int, through: int, targets: Iterable[RewindTarget]) -> list[Rewind]:
    """Returns the rewinds of these targets that are newer than generation `after` and no newer than `through`."""
    query = """select table_name, ledger, last_ledger, contract_ids from lumen.rewinds
               where id > %s and id <= %s and table_name = any(%s)"""
    rows = connection.execute(query, [after, through, [target.stored_name for target in targets]])
    return [Rewind(RewindTarget.parse(name), first, last, contracts) for name, first, last, contracts in rows]


def targets_since(connection: Connection, after: int) -> list[RewindTarget]:
    """Returns the distinct targets of the rewinds that are newer than generation `after`."""
    rows = connection.execute("select distinct table_name from lumen.rewinds where id > %s", [after])
    return [RewindTarget.parse(name) for (name,) in rows]
