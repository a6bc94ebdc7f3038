"""A consumer that keeps balances as a fold: python -m tests.support.fold_consumer API_URL DATABASE_URL"""

import sys
import time

from lumen_etl.client import Client, PostgresSink

SCHEMA = """
create table moves (row_id text primary key,
                    ledger int4, contract_id text, from_addr text, to_addr text, amount numeric);
create table holdings (contract_id text, holder text, amount numeric, primary key (contract_id, holder))
"""
SIDES = "lateral (values (from_addr, -amount), (to_addr, amount)) as side (holder, change)"
_FOLD = f"""insert into holdings select contract_id, holder, %s * sum(change) from moves, {SIDES}
            where holder is not null and {{}} group by 1, 2
            on conflict (contract_id, holder) do update set amount = holdings.amount + excluded.amount"""


def apply(batch):
    batch.insert("moves")
    time.sleep(0.02)  # So that a kill often lands inside the transaction.
    batch.transaction.execute(_FOLD.format("row_id = any(%s)"), [1, [row["row_id"] for row in batch.rows]])


def undo(connection, ledger):
    connection.execute(_FOLD.format("ledger >= %s"), [-1, ledger])


if __name__ == "__main__":
    sink = PostgresSink(sys.argv[2], "fold", ["moves"], on_rollback=undo)
    Client(sys.argv[1]).consume(apply, table="transfers", limit=4, sink=sink, on_progress=lambda _: print(flush=True))
