"""A Python asset that keeps a table in another database in step with Lumen ETL's transfers."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import dagster as dg

from lumen_etl.orchestration import LumenResource

SUPPLY_CHANGES = """select ledger, event_id, contract_id, kind, amount::text from transfers
                    where ledger between %s and %s and kind <> 'transfer'"""


class Warehouse(dg.ConfigurableResource):
    """The team's own database."""

    path: str

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.execute("begin immediate")  # Two runs at once would both add the same ledgers.
            yield connection


@dg.asset(deps=[dg.AssetKey(["stellar", "transfers"])], kinds={"python", "sqlite"})
def events(lumen: LumenResource, warehouse: Warehouse) -> dg.MaterializeResult:
    """One row for each event that changed a token's supply: a mint, a burn or a clawback."""
    with warehouse.transaction() as db:
        db.execute("create table if not exists events (ledger int, id text, token text, kind text, amount text)")
        db.execute("create index if not exists events_by_ledger on events (ledger)")
        db.execute("create table if not exists cursors (asset text primary key, cursor text)")
        (cursor,) = db.execute("select cursor from cursors where asset = 'events'").fetchone() or [None]
        with lumen.changes(["transfers"], cursor) as changes:
            db.executemany("delete from events where ledger between ? and ?", changes.rewound)
            for first, last in changes.new:
                rows = changes.connection.cursor().stream(SUPPLY_CHANGES, [first, last])
                db.executemany("insert into events values (?, ?, ?, ?, ?)", rows)
        # The cursor commits with the rows, so a run that crashes leaves neither.
        db.execute("replace into cursors values ('events', ?)", [changes.cursor])
    return dg.MaterializeResult(metadata={"new": str(changes.new), "rewound": str(changes.rewound)})
