"""Makes ledgers that are read again agree with the stored rows, in the two things that sources tell differently.

Up to 0.3.0, storage changes were numbered in the order of their node. Readers hold those ids, so such changes keep
them. And `getEvents` may not say whether a fee's transaction succeeded, which must not erase a stored answer.
"""

from dataclasses import dataclass, replace

import polars as pl
from psycopg import sql

from lumen_etl.chain.positions import INDEX_BITS
from lumen_etl.chain.ranges import Ranges
from lumen_etl.pipeline.batch import Batch
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage.records import read_coverage, to_multirange, to_ranges
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection, Database, scalar
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import CHANGE_CONTEXT, CHANGES, EVENTS

_FLAG = "in_successful_call"
_EVENT = ["ledger", "position", "tx_hash"]
# A slot is the part of a position before the index: an operation, the end of a transaction, or the end of a ledger.
_SLOT = ["ledger", "slot"]
_ENTRY = [*_SLOT, "contract_id", "durability", "key"]
_PLACE = ["ledger", "position"]
_SPARE_INDEXES = 1_000_000_000  # No ledger has this many changes.


@dataclass(frozen=True)
class Reconciler:
    database: Database
    scope: Scope
    unsorted: Ranges
    """The ledgers whose stored changes may be in their node's order."""
    flagged: Ranges
    """The ledgers whose stored events may know what the source does not."""

    @classmethod
    def of(cls, database: Database, connection: Connection, scope: Scope, *, has_state: bool) -> "Reconciler":
        """`has_state` is the source's. For ledgers that are new, this one query is all the cost."""
        if has_state:
            query = "select range_agg(ledgers * %s) from lumen.unsorted_changes"
            return cls(
                database, scope, to_ranges(scalar(connection, query, [to_multirange(scope.span)]) or []), Ranges()
            )
        held = read_coverage(connection, EVENTS.name, scope.span).scopes(scope)
        return cls(database, scope, Ranges(), Ranges(part.span for part in held))

    def for_writing(self, batch: Batch) -> Batch:
        if self.unsorted & Ranges([batch.span]) and len(batch.changes):
            with self.database.connect() as connection:
                batch = replace(batch, changes=self._with_stored_positions(connection, batch.changes))
        if self.flagged & Ranges([batch.span]) and batch.events[_FLAG].has_nulls():
            unknown = batch.events.filter(pl.col(_FLAG).is_null())
            condition = sql.SQL("position = any({}::int8[])").format(unknown["position"].unique().to_list())
            batch = self._with_stored_flags(batch, condition)
        return batch

    def for_comparing(self, batch: Batch) -> Batch:
        """A stored flag that is unknown is not wrong, though the source knows it."""
        return self._with_stored_flags(self.for_writing(batch), sql.SQL(f"{_FLAG} is null"))

    def _with_stored_flags(self, batch: Batch, condition: sql.Composable) -> Batch:
        """The stored events that meet the condition lend their flags to the batch."""
        within = sql.SQL("{} and {}").format(Scope(batch.span, self.scope.contracts).condition, condition)
        with self.database.connect() as connection:
            stored = row_audit.sound_rows(connection, EVENTS, within).select(*_EVENT, _FLAG)
        return replace(batch, events=batch.events.update(stored, on=_EVENT, include_nulls=True))

    def _with_stored_positions(self, connection: Connection, changes: pl.DataFrame) -> pl.DataFrame:
        ledgers = changes["ledger"].unique().sort().to_list()
        everyone = sql.SQL("ledger between {} and {} and ledger = any({}::int4[])").format(
            ledgers[0], ledgers[-1], ledgers
        )
        context = row_audit.sound_rows(connection, CHANGE_CONTEXT, everyone)
        copies = [
            row_audit.sound_rows(connection, CHANGES, everyone).with_columns(copy=pl.lit("")),
            context.with_columns(copy="contract_id", contract_id="actual_contract_id"),
        ]
        columns = [*_PLACE, "contract_id", "durability", "key", "change_type", "copy"]
        staying = sql.SQL("select ledger, position from {} where {} and not {}").format(
            physical(CHANGES.name), everyone, self.scope.contract_condition
        )
        reserved = pl.DataFrame(connection.execute(staying).fetchall(), changes.select(_PLACE).schema, orient="row")
        return renumbered(changes, pl.concat(copy.select(columns) for copy in copies), reserved)


def renumbered(changes: pl.DataFrame, stored: pl.DataFrame, reserved: pl.DataFrame) -> pl.DataFrame:
    """Gives each change the position that it is stored at, and the others positions that are still free.

    `stored` can have a change several times: its column `copy` is empty for the change's own row, and otherwise names
    the contract that keeps it as context. `reserved` has the places of the rows that the write leaves as they are.
    """
    slot = (pl.col("position") // (1 << INDEX_BITS)).alias("slot")
    new = changes.with_columns(slot).group_by(_ENTRY).agg("change_type", "position")
    # An entry's changes are matched together, so that a restoration can never land after its update.
    old = stored.with_columns(slot).sort(_PLACE).group_by(*_ENTRY, "copy").agg("change_type", target="position")
    matched = new.join(old, on=[*_ENTRY, "change_type"]).sort("copy").unique(_ENTRY, keep="first")
    kept = matched.explode("position", "target")
    # Context that came from another node than the rows around it can name a place that is not its own.
    is_reserved = pl.struct("ledger", position="target").is_in(reserved.to_struct().implode())
    clashes = (pl.col("copy") != "") & (is_reserved | pl.struct("ledger", "target").is_duplicated())
    kept = kept.filter(~clashes.any().over(_ENTRY)).select(*_PLACE, "target")

    places = changes.select(*_PLACE, slot)
    taken = pl.concat([reserved, kept.select("ledger", position="target")])
    free = places.join(taken, on=_PLACE, how="anti", maintain_order="left")
    others = places.join(kept, on=_PLACE, how="anti", maintain_order="left")
    # Changes that are not stored yet move only if a place of theirs is taken, and then to the places left vacant.
    crowded = others.join(taken, on=_PLACE, how="semi")
    others = others.join(crowded, on=_SLOT, how="semi", maintain_order="left")
    rank = pl.int_range(pl.len()).over(_SLOT).alias("rank")
    vacancies = free.select(*_SLOT, rank, target="position")
    moved = others.with_columns(rank).join(vacancies, on=[*_SLOT, "rank"], how="left")
    # Under a contract filter, only some of a ledger's evictions are known, so there may be too few vacancies.
    spare = pl.col("position") + _SPARE_INDEXES
    target = pl.when(pl.col("target").has_nulls().over(_SLOT)).then(spare).otherwise("target").alias("target")
    targets = pl.concat([kept, moved.select(*_PLACE, target)])
    placed = changes.join(targets, on=_PLACE, how="left").with_columns(position=pl.coalesce("target", "position"))
    return placed.drop("target").sort(_PLACE)
