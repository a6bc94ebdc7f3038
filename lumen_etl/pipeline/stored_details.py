"""Makes the details of ledgers that are read again agree with the stored ones, so that a write never loses any.

The details are a ledger's transactions, calls, trades, account balances and lifetimes. A new reading can lack stored
rows for two reasons. Its contract filter may differ from an earlier one, in a table whose rows span contracts and are
replaced a whole ledger at a time. Or its node may record no diagnostics, from which inner calls and errors come.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import SourceError, StoreError
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.raw_inputs import RAW_INPUTS
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage.details import WITHOUT_DIAGNOSTICS, read_detail_coverage, without_diagnostics
from lumen_etl.store.coverage.groups import keys_within
from lumen_etl.store.coverage.records import Coverage
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.schema.tables import CALLS, LEDGERS, TRANSACTIONS, TableSpec

_PLACE = ["ledger", "position"]
_ERROR_COLUMNS = ("error", "error_message", "raised_by")
_IS_DIAGNOSED = (pl.col("depth") > 0) | pl.col("error").is_not_null()
_IS_DIAGNOSED_SQL = sql.SQL("(depth > 0 or error is not null)")


def diagnostics_seen(batch: Batch) -> dict[int, bool]:
    """Returns whether the batch's source had diagnostics, for each ledger that shows it. One without calls does not."""
    if CALLS.name not in batch.details:
        return {}
    calls = batch.details[CALLS.name]
    # A node with diagnostics gives some for every call that succeeds, and the scanner notes if it has not.
    telling = calls["ledger"].filter(calls["successful"] | (calls["depth"] > 0) | calls["error"].is_not_null())
    return dict.fromkeys(telling.unique().to_list(), True) | dict.fromkeys(batch.undiagnosed, False)


@dataclass(frozen=True)
class StoredDetails:
    """What the detail tables held of one scope (a span of ledgers and a set of contracts) when a write began."""

    database: Database
    scope: Scope
    tables: list[TableSpec]
    """The tables that the write involves. Only the detail tables among them count."""
    coverage: Coverage
    """Their coverage for every contract, from the ledger before the scope."""

    @classmethod
    def read(cls, database: Database, connection: Connection, scope: Scope, tables: list[TableSpec]) -> "StoredDetails":
        span = Span(scope.span.first - 1, scope.span.last)
        return cls(database, scope, tables, read_detail_coverage(connection, tables, span))

    def has_changed(self, connection: Connection, span: Span) -> bool:
        """Returns whether another writer has since added contracts or diagnostics to these ledgers."""

        def essentials(coverage: Coverage) -> tuple[set[Scope], Ranges]:
            return set(coverage.scopes(Scope(span))), without_diagnostics(coverage) & Ranges([span])

        return essentials(read_detail_coverage(connection, self.tables, span)) != essentials(self.coverage)

    def ledgers_of_other_contracts(self, span: Span) -> Ranges:
        """Returns the ledgers of the span that are stored for a contract outside the scope."""
        contracts = self.scope.contracts
        entries = self.coverage.entries if contracts else []
        others = [entry.ledgers for entry in entries if entry.contract not in keys_within(entry.contract, contracts)]
        return Ranges.union(others) & Ranges([span])

    def undiagnosed(self, seen: Mapping[int, bool], last: int, source: str) -> Ranges:
        """Returns the scope's ledgers up to `last` for which the source had no diagnostics, given `diagnostics_seen`.

        A ledger that does not show it counts as the one before it did, which keeps the coverage in few ranges.
        """
        first = self.scope.span.first
        lacked = (e.ledgers for e in self.coverage.entries if e.source == source + WITHOUT_DIAGNOSTICS)
        changes = sorted({first: not Ranges.union(lacked).span_of(first - 1), **seen}.items())
        ends = [ledger - 1 for ledger, _ in changes[1:]] + [last]
        return Ranges((ledger, end) for (ledger, has_any), end in zip(changes, ends, strict=True) if not has_any)

    def for_writing(self, batch: Batch) -> Batch:
        """Returns the batch with the stored details that it lacks."""
        if not batch.details or not self.coverage.stored_for_any & Ranges([batch.span]):
            return batch
        with self.database.connect() as connection:
            kept = {name: [rows] for name, rows in self._stored_diagnostics(connection, batch).items()}
            for name, new in batch.details.items():
                if (table := RAW_INPUTS[name].table).spans_contracts:
                    for span in self.ledgers_of_other_contracts(batch.span):
                        kept.setdefault(name, []).append(_rows_missing_from(new, connection, table, span))
        # The stored diagnostics come first, since they replace the same calls without their errors.
        merged = {
            name: pl.concat([*parts, RAW_INPUTS[name].typed(batch.details[name])])
            .unique(_PLACE, keep="first")
            .sort(_PLACE)
            for name, parts in kept.items()
        }
        return replace(batch, details={**batch.details, **merged})

    def _stored_diagnostics(self, connection: Connection, batch: Batch) -> dict[str, pl.DataFrame]:
        """Returns, by table, the stored rows that came from diagnostics, in the ledgers where the batch shows none."""
        seen = diagnostics_seen(batch)
        ledgers = [header.sequence for header in batch.headers if not seen.get(header.sequence)]
        if CALLS.name not in batch.details or not ledgers:
            return {}
        within = sql.SQL("{} and ledger = any({}::int4[])").format(Scope(batch.span).condition, ledgers)
        of_calls = sql.SQL(" and ").join([within, self.scope.contract_condition, _IS_DIAGNOSED_SQL])
        calls = row_audit.checked_rows(connection, CALLS, of_calls)
        if lost := Ranges.of(ledger for ledger in calls.filter(~pl.col("is_intact"))["ledger"] if ledger in seen):
            raise SourceError(
                f"the stored calls of ledgers {lost} are damaged, and this source has no diagnostics to restore them "
                "from; run `lumen-etl verify --repair` with one that has"
            )
        found = {CALLS.name: calls.filter("is_intact")}
        if LEDGERS.name in batch.details:
            diagnosed = row_audit.intact_rows(connection, LEDGERS, within).filter("has_diagnostics")
            new = batch.details[LEDGERS.name].join(diagnosed, on="ledger", how="semi")
            # Under a filter, an inner call may be the only reason that a ledger has a row.
            called = diagnosed.join(calls, on="ledger", how="semi").join(new, on="ledger", how="anti")
            parts = new.with_columns(has_diagnostics=True), called
            found[LEDGERS.name] = pl.concat(map(RAW_INPUTS[LEDGERS.name].typed, parts))
        if TRANSACTIONS.name in batch.details and self.scope.contracts and len(calls):
            # Under a filter, only an inner call may show that a transaction concerns a wanted contract.
            of_hashes = sql.SQL("{} and tx_hash = any({})").format(within, calls["tx_hash"].unique().to_list())
            found[TRANSACTIONS.name] = row_audit.intact_rows(connection, TRANSACTIONS, of_hashes)
        return {name: RAW_INPUTS[name].typed(rows) for name, rows in found.items()}

    def for_comparing(self, batch: Batch) -> Batch:
        """Returns the batch as `for_writing` does, but without the diagnostics that the stored ledgers never had.

        Their absence is not damage. Calls that were stored and then deleted still show in the summaries.
        """
        batch = self.for_writing(batch)
        if CALLS.name not in batch.details:
            return batch
        details, whole = dict(batch.details), Scope(batch.span).condition
        with self.database.connect() as connection:
            stored = {
                table.name: row_audit.checked_rows(connection, table, whole)
                for table in (CALLS, TRANSACTIONS, LEDGERS)
                if table.name in details
            }
        diagnosed = stored[CALLS.name].filter(_IS_DIAGNOSED).select("ledger", "contract_id").to_struct().implode()
        had_them = pl.struct("ledger", "contract_id").is_in(diagnosed)
        calls, is_expected = details[CALLS.name], had_them | (pl.col("depth") == 0)
        details[CALLS.name] = calls.filter(is_expected).with_columns(
            pl.when(had_them).then(name).alias(name) for name in _ERROR_COLUMNS
        )
        if TRANSACTIONS.name in details and self.scope.contracts:
            unknown = calls.filter(~is_expected).join(stored[TRANSACTIONS.name], on="tx_hash", how="anti")
            details[TRANSACTIONS.name] = details[TRANSACTIONS.name].join(unknown, on="tx_hash", how="anti")
        if LEDGERS.name in details:
            flags = stored[LEDGERS.name].filter("is_intact").select("ledger", "has_diagnostics")
            details[LEDGERS.name] = details[LEDGERS.name].update(flags, on="ledger")
            return replace(batch, details=details).without_idle_ledgers(keep=stored[LEDGERS.name]["ledger"])
        return replace(batch, details=details)


def _rows_missing_from(new: pl.DataFrame, connection: Connection, table: TableSpec, span: Span) -> pl.DataFrame:
    """Returns the table's stored rows in the span that `new` lacks.

    Raises if one is damaged, because writing it again would give it a matching digest.
    """
    rows = row_audit.checked_rows(connection, table, Scope(span).condition).join(new, on=_PLACE, how="anti")
    if damaged := Ranges.of(rows.filter(~pl.col("is_intact"))["ledger"]):
        raise StoreError(f"{table.name} is damaged in ledgers {damaged}; run `lumen-etl verify --repair` first")
    return RAW_INPUTS[table.name].typed(rows)
