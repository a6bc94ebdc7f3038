"""Makes ledgers that are read again agree with their stored rows, in the two details where sources differ.

The first is the position of a storage change, from which its id is made. Release 0.3.0 numbered changes in the order
that their node listed them, and they are now sorted first. Readers hold the old ids, so stored changes keep them.

The second is an event's success flag, `in_successful_call`. `getEvents` may not say whether a fee's transaction
succeeded, and that must not erase a flag that is stored.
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

_SUCCESS_FLAG = "in_successful_call"
_EVENT_KEY = ["ledger", "position", "tx_hash"]
# A slot is the part of a position before the index: an operation, the end of a transaction, or the end of a ledger.
_SLOT_KEY = ["ledger", "slot"]
_ENTRY_KEY = [*_SLOT_KEY, "contract_id", "durability", "key"]
_POSITION_KEY = ["ledger", "position"]
_SPARE_INDEXES = 1_000_000_000  # No ledger has this many changes.


@dataclass(frozen=True)
class Reconciler:
    """Copies stored positions and success flags into the batches of one scope (a span of ledgers and contracts)."""

    database: Database
    scope: Scope
    unsorted: Ranges
    """The ledgers whose stored changes may be in their node's order."""
    with_flags: Ranges
    """The ledgers whose stored events may have a success flag that the source lacks."""

    @classmethod
    def read(cls, database: Database, connection: Connection, scope: Scope, *, has_state: bool) -> "Reconciler":
        """Finds which of the scope's ledgers need reconciling. For new ledgers, this one query is the whole cost.

        `has_state` says whether the source gives whole ledgers, with storage changes and every success flag.
        """
        if has_state:
            query = "select range_agg(ledgers * %s) from lumen.unsorted_changes"
            unsorted = to_ranges(scalar(connection, query, [to_multirange(scope.span)]) or [])
            return cls(database, scope, unsorted, Ranges())
        stored = read_coverage(connection, EVENTS.name, scope.span).scopes(scope)
        return cls(database, scope, Ranges(), Ranges(part.span for part in stored))

    def for_writing(self, batch: Batch) -> Batch:
        """Returns the batch with its changes at their stored positions, and stored flags in place of unknown ones."""
        if self.unsorted & Ranges([batch.span]) and len(batch.changes):
            with self.database.connect() as connection:
                batch = replace(batch, changes=self._with_stored_positions(connection, batch.changes))
        if self.with_flags & Ranges([batch.span]) and batch.events[_SUCCESS_FLAG].has_nulls():
            unknown = batch.events.filter(pl.col(_SUCCESS_FLAG).is_null())
            condition = sql.SQL("position = any({}::int8[])").format(unknown["position"].unique().to_list())
            batch = self._with_stored_flags(batch, condition)
        return batch

    def for_comparing(self, batch: Batch) -> Batch:
        """Returns the batch as `for_writing` does, but with a null flag wherever the stored flag is null.

        A stored flag that is unknown is not damage, even though this source knows it.
        """
        return self._with_stored_flags(self.for_writing(batch), sql.SQL(f"{_SUCCESS_FLAG} is null"))

    def _with_stored_flags(self, batch: Batch, condition: sql.Composable) -> Batch:
        """Returns the batch with success flags copied from the stored events that meet the condition."""
        within = sql.SQL("{} and {}").format(Scope(batch.span, self.scope.contracts).condition, condition)
        with self.database.connect() as connection:
            stored = row_audit.intact_rows(connection, EVENTS, within).select(*_EVENT_KEY, _SUCCESS_FLAG)
        return replace(batch, events=batch.events.update(stored, on=_EVENT_KEY, include_nulls=True))

    def _with_stored_positions(self, connection: Connection, changes: pl.DataFrame) -> pl.DataFrame:
        """Returns the changes, renumbered to agree with every contract's stored changes in the same ledgers."""
        ledgers = changes["ledger"].unique().sort().to_list()
        in_these_ledgers = sql.SQL("ledger between {} and {} and ledger = any({}::int4[])").format(
            ledgers[0], ledgers[-1], ledgers
        )
        context = row_audit.intact_rows(connection, CHANGE_CONTEXT, in_these_ledgers)
        copies = [
            row_audit.intact_rows(connection, CHANGES, in_these_ledgers).with_columns(copy=pl.lit("")),
            context.with_columns(copy="contract_id", contract_id="actual_contract_id"),
        ]
        columns = [*_POSITION_KEY, "contract_id", "durability", "key", "change_type", "copy"]
        other_contracts_query = sql.SQL("select ledger, position from {} where {} and not {}").format(
            physical(CHANGES.name), in_these_ledgers, self.scope.contract_condition
        )
        reserved = pl.DataFrame(
            connection.execute(other_contracts_query).fetchall(), changes.select(_POSITION_KEY).schema, orient="row"
        )
        return renumber_changes(changes, pl.concat(copy.select(columns) for copy in copies), reserved)


def renumber_changes(changes: pl.DataFrame, stored: pl.DataFrame, reserved: pl.DataFrame) -> pl.DataFrame:
    """Returns the changes with each stored one at its stored position, and each other one at a free position.

    `stored` can list a change several times. Its column `copy` is empty for the change's own row, and otherwise names
    a contract that stores the change as context, because both took part in one operation. `reserved` has the ledger
    and position of each stored change that belongs to a contract outside the write, and that so stays where it is.
    """
    slot = (pl.col("position") // (1 << INDEX_BITS)).alias("slot")
    new = changes.with_columns(slot).group_by(_ENTRY_KEY).agg("change_type", "position")
    # An entry's changes are matched together, so that a restoration can never land after its update.
    old = (
        stored.with_columns(slot)
        .sort(_POSITION_KEY)
        .group_by(*_ENTRY_KEY, "copy")
        .agg("change_type", target="position")
    )
    matched = new.join(old, on=[*_ENTRY_KEY, "change_type"]).sort("copy").unique(_ENTRY_KEY, keep="first")
    kept = matched.explode("position", "target")
    # A context row that came from another node than the rows around it can have a position that another change uses.
    is_reserved = pl.struct("ledger", position="target").is_in(reserved.to_struct().implode())
    clashes = (pl.col("copy") != "") & (is_reserved | pl.struct("ledger", "target").is_duplicated())
    kept = kept.filter(~clashes.any().over(_ENTRY_KEY)).select(*_POSITION_KEY, "target")

    positions = changes.select(*_POSITION_KEY, slot)
    taken = pl.concat([reserved, kept.select("ledger", position="target")])
    free = positions.join(taken, on=_POSITION_KEY, how="anti", maintain_order="left")
    unmatched = positions.join(kept, on=_POSITION_KEY, how="anti", maintain_order="left")
    # A slot's new changes move only if one of their positions is taken. They then fill its vacant positions in order.
    crowded = unmatched.join(taken, on=_POSITION_KEY, how="semi")
    unmatched = unmatched.join(crowded, on=_SLOT_KEY, how="semi", maintain_order="left")
    rank = pl.int_range(pl.len()).over(_SLOT_KEY).alias("rank")
    vacancies = free.select(*_SLOT_KEY, rank, target="position")
    moved = unmatched.with_columns(rank).join(vacancies, on=[*_SLOT_KEY, "rank"], how="left")
    # Under a contract filter, only some of a ledger's evictions are known, so there may be too few vacancies.
    spare = pl.col("position") + _SPARE_INDEXES
    target = pl.when(pl.col("target").has_nulls().over(_SLOT_KEY)).then(spare).otherwise("target").alias("target")
    targets = pl.concat([kept, moved.select(*_POSITION_KEY, target)])
    placed = changes.join(targets, on=_POSITION_KEY, how="left").with_columns(
        position=pl.coalesce("target", "position")
    )
    return placed.drop("target").sort(_POSITION_KEY)
