"""Decides which ledgers retention drops, so that each one reaches the latest tables and the subscriptions first.

The *floor* is the oldest ledger to keep.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lumen_etl.chain.ranges import FIRST_LEDGER
from lumen_etl.formats.cursors import ANY_DATABASE, Cursor
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.interfaces.instance_pruning import prune_instances
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.retention import pruning
from lumen_etl.store.rollups.aggregation import Aggregator
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle

_SUBSCRIPTION_CURSORS = f"""
select cursors.id, cursor, coalesce(terms ->> 'table', 'events')
from lumen.subscriptions join lumen.subscription_cursors as cursors on subscription_id = subscriptions.id
where {api_keys.HAS_A_KEY}"""

# No rewind takes a reader back beyond its origin, the ledger at which it started.
_FIRST_REWOUND_LEDGERS = """
select cursor_id, greatest(min(ledger), origin)
from unnest(%b::int8[], %b::text[], %b::int8[], %b::int4[]) as reader (cursor_id, target, generation, origin)
join lumen.rewinds on table_name = target and id > generation and last_ledger >= origin
group by cursor_id, origin"""


@dataclass(frozen=True)
class Retention:
    """The rules for dropping old ledgers. `enforce` applies them."""

    ledgers: int
    """How many of the newest ledgers to keep."""
    segment_ledgers: int
    grace_secs: float = 0
    """How long retention waits for a subscription. Without a limit, one dead endpoint could fill the disk."""
    tables: Collection[str] = ()
    """The plugins' tables that are being written, whose gaps stay wanted."""
    named_contracts: Collection[str] = ()
    """The contracts of CONTRACT_IDS and FACTORY_IDS, whose instances are kept even if they have no stored rows."""
    lifetimes: Mapping[str, KeyLifecycle] = field(default_factory=dict)
    """By latest table, the rows that create and delete a key. Only these tables have their deleted keys dropped."""
    rollups: Sequence[Aggregator] = ()
    """The rollups that this process can count. Retention waits for them, so that their totals outlive the rows."""

    @property
    def _step(self) -> int:
        """The number of ledgers by which the floor moves at a time.

        It is a whole segment, which can be dropped without deleting rows, unless that would keep over twice the ledgers
        asked for.
        """
        return self.segment_ledgers if self.ledgers >= self.segment_ledgers else max(self.ledgers // 10, 1)

    def floor(self, newest: int) -> int:
        """Returns the oldest ledger to keep when `newest` is the newest one."""
        return max(newest + 1 - self.ledgers, 0) // self._step * self._step

    def enforce(self, connection: Connection, newest: int) -> None:
        """Drops the old ledgers, except those that a subscription still needs, and then the unused instances.

        Raises LockNotAvailable if a long query is reading a table.
        """
        floor = self.floor(newest)
        if _has_work(connection, floor):
            generation = rewinds.generation(connection)
            floor = self._floor_for_subscriptions(connection, floor) // self._step * self._step
            if _has_work(connection, floor):
                pruning.prune(
                    connection, floor, self.segment_ledgers, self.tables, generation, self.lifetimes, self.rollups
                )
                prune_instances(connection, self.named_contracts)

    def _floor_for_subscriptions(self, connection: Connection, floor: int) -> int:
        """Returns the floor, lowered to the first ledger that a subscription within its grace period still needs.

        A cursor's grace period starts when the floor first overtakes it, which is recorded here, and is reset when it
        catches up.
        """
        needs = {cursor_id: first for cursor_id, first in _first_ledgers_needed(connection).items() if first < floor}
        rows = connection.execute(
            """with marked as (update lumen.subscription_cursors
                               set overtaken_at = case when id = any(%(late)s) then now() end
                               where (id = any(%(late)s)) = (overtaken_at is null))
               select id from lumen.subscription_cursors
               where id = any(%(late)s) and coalesce(overtaken_at, now()) > now() - %(grace)s * interval '1s'""",
            {"late": list(needs), "grace": self.grace_secs},
        )
        return min((needs[cursor_id] for (cursor_id,) in rows), default=floor)


def _has_work(connection: Connection, floor: int) -> bool:
    """Returns whether the floor has risen, or any table stores ledgers below it.

    Rows can appear below a floor that has not moved, when a gap there is filled.
    """
    query = """select retention_floor < %s or exists (select from lumen.coverage where lower(ledgers) < %s)
               from lumen.progress"""
    return bool(scalar(connection, query, [floor, floor]))


def _first_ledgers_needed(connection: Connection) -> dict[int, int]:
    """Returns the first ledger that each subscription cursor still needs, by the cursor's id.

    That is the cursor's own ledger, unless a rewind that it has not seen yet will take it further back.
    """
    rows = connection.execute(_SUBSCRIPTION_CURSORS).fetchall()
    cursors = {
        cursor_id: (Cursor.parse(text) if text else Cursor.before(FIRST_LEDGER), table)
        for cursor_id, text, table in rows
    }
    needs = {cursor_id: cursor.ledger for cursor_id, (cursor, _) in cursors.items()}
    # A cursor that this database did not issue has no generation, and is not rewound.
    issued = {cursor_id: pair for cursor_id, pair in cursors.items() if pair[0].database != ANY_DATABASE}
    if not issued:
        return needs
    targets = rewinds.targets_since(connection, min(cursor.generation for cursor, _ in issued.values()))
    readers = [
        (cursor_id, target.stored_name, cursor.generation, cursor.origin)
        for cursor_id, (cursor, table) in issued.items()
        for target in targets
        if target.table == table
    ]
    if readers:
        columns = [list(column) for column in zip(*readers, strict=True)]
        for cursor_id, first in connection.execute(_FIRST_REWOUND_LEDGERS, columns):
            needs[cursor_id] = min(needs[cursor_id], first)
    return needs
