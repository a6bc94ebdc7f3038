"""Decides which ledgers retention drops. Each one reaches the latest tables and the subscriptions first."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lumen_etl.chain.ranges import FIRST_LEDGER
from lumen_etl.formats.cursors import ANY_DATABASE, Cursor
from lumen_etl.store.access import api_keys
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.interfaces.instance_pruning import prune_instances
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.retention import pruning
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle

_SUBSCRIPTION_CURSORS = f"""
select place.id, cursor, coalesce(terms ->> 'table', 'events')
from lumen.subscriptions as own join lumen.subscription_cursors as place on subscription_id = own.id
where {api_keys.HAS_A_KEY}"""


@dataclass(frozen=True)
class Retention:
    ledgers: int
    segment_ledgers: int
    grace_secs: float = 0
    """How long it waits for a subscription. Without a limit, one dead endpoint could fill the disk."""
    tables: Collection[str] = ()
    """The plugins' tables that are being written, whose gaps stay wanted."""
    named_contracts: Collection[str] = ()
    """CONTRACT_IDS, whose instances are kept however quiet they are."""
    lifetimes: Mapping[str, KeyLifecycle] = field(default_factory=dict)
    """Of the latest tables whose deleted keys are dropped."""

    @property
    def _step(self) -> int:
        """The floor moves a segment at a time, which costs no row deletes, unless that would keep over twice what
        was asked."""
        return self.segment_ledgers if self.ledgers >= self.segment_ledgers else max(self.ledgers // 10, 1)

    def floor(self, newest: int) -> int:
        """The oldest ledger to keep."""
        return max(newest + 1 - self.ledgers, 0) // self._step * self._step

    def enforce(self, connection: Connection, newest: int) -> None:
        """Raises LockNotAvailable if a long query is reading a table."""
        floor = self.floor(newest)
        if _has_work(connection, floor):
            generation = rewinds.generation(connection)
            floor = self._wait_for_subscriptions(connection, floor) // self._step * self._step
            if _has_work(connection, floor):
                pruning.prune(connection, floor, self.segment_ledgers, self.tables, generation, self.lifetimes)
                prune_instances(connection, self.named_contracts)

    def _wait_for_subscriptions(self, connection: Connection, floor: int) -> int:
        """Lowers the floor to the first ledger that a subscription within its grace period still needs."""
        needs = {place: first for place, first in _first_ledgers_needed(connection).items() if first < floor}
        rows = connection.execute(
            """with marked as (update lumen.subscription_cursors
                               set overtaken_at = case when id = any(%(late)s) then now() end
                               where (id = any(%(late)s)) = (overtaken_at is null))
               select id from lumen.subscription_cursors
               where id = any(%(late)s) and coalesce(overtaken_at, now()) > now() - %(grace)s * interval '1s'""",
            {"late": list(needs), "grace": self.grace_secs},
        )
        return min((needs[place] for (place,) in rows), default=floor)


def _has_work(connection: Connection, floor: int) -> bool:
    """Rows can appear below a floor that has not moved, when a gap there is filled."""
    query = """select retention_floor < %s or exists (select from lumen.coverage where lower(ledgers) < %s)
               from lumen.progress"""
    return bool(scalar(connection, query, [floor, floor]))


def _first_ledgers_needed(connection: Connection) -> dict[int, int]:
    """For each subscription's cursor. A rewind that it has not heard of yet will take it back."""
    rows = connection.execute(_SUBSCRIPTION_CURSORS).fetchall()
    cursors = {
        place: (Cursor.parse(text) if text else Cursor.before(FIRST_LEDGER), table) for place, text, table in rows
    }
    issued = [(place, table, c) for place, (c, table) in cursors.items() if c.database != ANY_DATABASE]
    needs = {place: cursor.ledger for place, (cursor, _) in cursors.items()}
    if issued:
        query = """select place, greatest(min(ledger), origin)
                   from unnest(%b::int8[], %b::text[], %b::int8[], %b::int4[]) as reader (place, name, heard, origin)
                   join lumen.rewinds on id > heard and last_ledger >= origin
                   where substring(table_name from '^[^.:]+') = name
                   group by place, origin"""
        fields = ((place, table, cursor.generation, cursor.origin) for place, table, cursor in issued)
        for place, first in connection.execute(query, [list(column) for column in zip(*fields, strict=True)]):
            needs[place] = min(needs[place], first)
    return needs
