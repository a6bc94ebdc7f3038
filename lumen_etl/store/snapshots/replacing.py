"""Puts one table's staged seeds in place of what a snapshot supersedes, while writers go on changing the table.

A *survivor* is a row of the latest table that stays: it is outside the snapshot's scope, or is history that counts.
A stored ledger *counts* if it is after the snapshot's checkpoint, or is stored without a break up to it. The snapshot
*supersedes* the other ledgers, whose rows stay out of the latest table. A ledger is *released* when it starts to count.

There are two ways to join survivors and seeds. `Swap` copies the survivors to the staged table, which then takes the
latest table's name. `InPlace` writes the seeds into the latest table in short transactions.

The caller holds the table's merge lock, so the only other changes are small writes of new ledgers. *Catching up* finds
those by the ledgers that coverage has gained.
"""

from contextlib import ExitStack
from typing import Self

from psycopg import sql

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage.records import Coverage, to_multirange, unmerged_ledgers
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.retention import tombstones
from lumen_etl.store.schema.ddl import all_columns, column_names, managed_indexes, names, physical
from lumen_etl.store.schema.tables import Seeding
from lumen_etl.store.schema.view_definitions import changing_view
from lumen_etl.store.snapshots import seeds
from lumen_etl.store.snapshots.records import SeedScope, Snapshot, Snapshots, read_snapshots, write_snapshots
from lumen_etl.store.snapshots.staging import StagedSeeds
from lumen_etl.store.snapshots.superseded import Superseded, ever_stored
from lumen_etl.store.write import latest
from lumen_etl.store.write.latest import RANK, qualified

_PAGES_PER_STEP = 50
_KEYS_PER_STEP = 2_500


class Replacement:
    """What both ways share. Call `begin`, then `catch_up` any number of times, and then publish in one transaction.

    That transaction calls `lock`, `catch_up`, `finish` and, under the publish lock, `record`.
    """

    def __init__(
        self,
        connection: Connection,
        staged: StagedSeeds,
        scope: SeedScope,
        snapshot: Snapshot,
        earlier_snapshots: Snapshots,
        superseded: Superseded,
    ) -> None:
        self.spec, self.staged = staged.spec, staged
        self._connection, self._scope, self._snapshot = connection, scope, snapshot
        self._earlier_snapshots = earlier_snapshots
        self._superseded_before = self._superseded = superseded
        self._seen = Coverage([])

    @classmethod
    def plan(cls, connection: Connection, staged: StagedSeeds, scope: SeedScope, snapshot: Snapshot) -> Self:
        """Reads the table's earlier snapshots and the ledgers that they supersede, and returns the replacement."""
        earlier = read_snapshots(connection, staged.spec)
        return cls(connection, staged, scope, snapshot, earlier, Superseded.read(connection, staged.spec, earlier))

    def begin(self) -> None:
        """Decides which rows survive. Call it once the table's merge lock is held."""
        connection, spec = self._connection, self.spec
        self._seen = self._read_coverage()
        self._superseded_before = Superseded.read(connection, spec, self._earlier_snapshots)
        snapshots = self._scope.applied_to(self._earlier_snapshots, self._snapshot)
        self._superseded = Superseded.read(connection, spec, snapshots, unmerged_ledgers(connection, spec))
        # Retention may have dropped the tombstone of a key that was deleted after the checkpoint.
        if is_current := tombstones.not_dropped_condition(connection, spec, "seed", after=self._snapshot.ledger):
            connection.execute(self._sql("delete from {staged} as seed where not {0}", is_current))

    def catch_up(self, *, is_final: bool = False) -> None:
        """Takes in the rows that writers have stored since the last call. A final call may be rolled back."""
        now = self._read_coverage()
        gained = Ranges.union(entry.ledgers - self._seen.stored_for(entry.contract) for entry in now.entries)
        if gained:
            bounds, ledgers = next(iter(gained.hull)), to_multirange(*gained)
            self._take_in(self._sql("ledger between {0} and {1} and ledger <@ {2}::int4multirange", *bounds, ledgers))
        if not is_final:
            self._seen = now

    def lock(self) -> None:
        """Takes the locks that keep other sessions from the table, until the transaction ends."""
        latest.lock_rows(self._connection, self.spec)

    def finish(self) -> None:
        """Makes the last changes to the table."""

    def record(self, *, is_loaded: bool = True) -> None:
        """Records the snapshot, and queues for merging the ledgers that count now but were left out earlier.

        Those were superseded either under the earlier snapshots, or when `begin` chose the survivors. Merging them
        rewinds no reader, since their rows were already in the feed. Call it under the publish lock.
        """
        connection, spec = self._connection, self.spec
        snapshots = self._scope.applied_to(self._earlier_snapshots, self._snapshot._replace(is_loaded=is_loaded))
        write_snapshots(connection, spec, snapshots)
        now = Superseded.read(connection, spec, snapshots)
        released = now.released_since(self._superseded_before) | now.released_since(self._superseded)
        latest.enqueue_stored(connection, spec, released, rewinds_lookups=False)

    def _take_in(self, condition: sql.Composable) -> None:
        """Accounts for the survivors that meet the condition."""
        raise NotImplementedError

    def _read_coverage(self) -> Coverage:
        assert self.spec.latest_of
        return ever_stored(self._connection, self.spec.latest_of)

    def _sql(self, template: str, *values: object) -> sql.Composed:
        """Fills in a template, in which `kept` is the alias of the latest table's row and `seed` of the staged one.

        `{survives}` is a condition on the innermost table, and `{kept_wins}` compares the two rows of one key.
        """
        spec = self.spec
        kept_wins = sql.SQL("({}) >= ({})").format(qualified("kept", RANK), qualified("seed", RANK))
        if self._snapshot.seeding == Seeding.WHOLE:
            kept_wins = sql.SQL("({} and not {} or {})").format(seeds.is_seed("seed"), seeds.is_seed("kept"), kept_wins)
        is_replaced = sql.SQL("{} and ({} or {})").format(
            self._scope.condition, seeds.is_seed(), self._superseded.condition
        )
        return sql.SQL(template).format(
            *values,
            table=physical(spec.name),
            staged=self.staged.table,
            columns=all_columns(spec),
            key=names(spec.key),
            same_key=sql.SQL("({}) = ({})").format(qualified("kept", spec.key), qualified("seed", spec.key)),
            survives=sql.SQL("not ({})").format(is_replaced),
            kept_wins=kept_wins,
        )

    def _save_displaced(self, condition: sql.Composable) -> None:
        """Saves the seeds that lose to the survivors which meet the condition.

        A seed need not be saved if the survivor is from the same ledger, since the two are then the same change.
        """
        displaced = self._sql(
            """select seed.* from {staged} as seed join (select * from {table} where {survives} and {0}) as kept
               on {same_key} where {1} and {kept_wins} and kept.ledger <> seed.ledger""",
            condition,
            seeds.is_seed("seed"),
        )
        self._connection.execute(seeds.save_displaced(self.spec, displaced, self._snapshot.id))


class Swap(Replacement):
    """Makes the staged table the latest table. Readers see no seed until it is published."""

    def begin(self) -> None:
        super().begin()
        self._take_in(sql.SQL("true"))

    def _take_in(self, condition: sql.Composable) -> None:
        connection = self._connection
        survivors = self._sql("(select {columns} from {table} where {survives} and {0}) as kept", condition)
        if not scalar(connection, self._sql("select exists (select from {0})", survivors)):
            return
        self._save_displaced(condition)
        connection.execute(
            self._sql("delete from {staged} as seed using {0} where {same_key} and {kept_wins}", survivors)
        )
        insert = """insert into {staged} ({columns})
                    select * from {0} where not exists (select from {staged} as seed where {same_key})"""
        connection.execute(self._sql(insert, survivors))

    def lock(self) -> None:
        # Readers lock the view before the table, and writers lock the table before its rows.
        self._view_change = ExitStack()
        self._view_change.enter_context(changing_view(self._connection, self.spec, self.spec, ()))
        self._connection.execute(self._sql("lock table {table}"))
        super().lock()

    def finish(self) -> None:
        connection, name, old_name = self._connection, self.spec.name, f"{self.staged.name}$"
        indexes = managed_indexes(connection, self.staged.name)
        connection.execute(self._sql("alter table {table} rename to {0}", sql.Identifier(old_name)))
        connection.execute(self._sql("alter table {staged} rename to {0}", sql.Identifier(name)))
        self._view_change.close()  # The view now selects from the new table.
        connection.execute(self._sql("drop table {0}", physical(old_name)))
        for index in indexes:
            new_name = sql.Identifier(name + index.name.removeprefix(self.staged.name))
            connection.execute(self._sql("alter index {0} rename to {1}", physical(index.name), new_name))


class InPlace(Replacement):
    """Writes the seeds into the latest table itself, which keeps whatever users have attached to it.

    Call `record` with `is_loaded` false before `write_seeds`. Readers then claim nothing from the snapshot, though they
    may see some of its rows, and writers leave out the history that it supersedes.
    """

    def write_seeds(self) -> None:
        """Writes the seeds, and deletes the keys that the snapshot lacks. Each step locks the rows only briefly."""
        connection, spec = self._connection, self.spec
        upsert = """insert into {table} as stored ({columns})
                    select {columns} from {staged} as seed where ctid >= {0}::tid and ctid < {1}::tid and not exists (
                        select from {table} as kept where {same_key} and {survives} and {kept_wins})
                    on conflict ({key}) do update set ({columns}) = ({2})"""
        size = "select pg_relation_size(%s::regclass) / current_setting('block_size')::int8"
        for page in range(0, scalar(connection, size, [self.staged.table.as_string()]), _PAGES_PER_STEP):
            bounds = f"({page},0)", f"({page + _PAGES_PER_STEP},0)"
            self._run_step(self._sql(upsert, *bounds, qualified("excluded", column_names(spec))))
        find_gone = """create temporary table gone as
                       select (row_number() over () - 1) / {0} as "$step", {key} from {table} as kept
                       where not ({survives}) and not exists (select from {staged} as seed where {same_key})"""
        count = connection.execute(self._sql(find_gone, _KEYS_PER_STEP)).rowcount
        connection.execute('create index on gone ("$step"); analyze gone')
        delete = (
            'delete from {table} where ({key}) in (select {key} from gone where "$step" = {0}) and not ({survives})'
        )
        for first in range(0, count, _KEYS_PER_STEP):
            self._run_step(self._sql(delete, first // _KEYS_PER_STEP))
        connection.execute("drop table pg_temp.gone")
        self._take_in(sql.SQL("true"))

    def _take_in(self, condition: sql.Composable) -> None:
        self._save_displaced(condition)

    def _run_step(self, statement: sql.Composed) -> None:
        with self._connection.transaction():
            # A step that a crash loses is done again, because the snapshot is published in a later commit.
            self._connection.execute("set local synchronous_commit = off")
            latest.lock_rows(self._connection, self.spec)
            self._connection.execute(statement)
