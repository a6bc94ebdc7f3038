"""Checks that each ledger's events of classic assets add up to its changes to accounts' balances.

The two come from different parts of a ledger, so this finds damage that a row's digest cannot, and a source that is
wrong. It applies where the source has classic events: those of fees and of operations that call no contract.
"""

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges
from lumen_etl.plugin.values import topic, value
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres import wire
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.tables import ACCOUNT_CHANGES, EVENTS, TRANSACTIONS, TableSpec

_LEDGERS_PER_READ = 100
_BALANCE = ["ledger", "contract_id", "holder"]
_PAYERS, _PAYEES = ["fee", "transfer", "burn", "clawback"], ["transfer", "mint"]


def unbalanced_ledgers(connection: Connection, scope: Scope) -> Ranges:
    """Returns the ledgers in which an account's events of some asset do not sum to the change in its balance.

    The scope must be stored in the detail tables.
    """
    parts = (Scope(span, scope.contracts) for span in scope.span.split(_LEDGERS_PER_READ))
    return Ranges.union(_check(connection, part) for part in parts)


def _check(connection: Connection, scope: Scope) -> Ranges:
    changes = _read(connection, ACCOUNT_CHANGES, scope.condition, "holder", "asset", "amount", "previous_amount")
    if changes.is_empty():
        return Ranges()
    assets = changes.select("contract_id", "asset").unique("contract_id")
    of_assets = Scope(scope.span, frozenset(assets["contract_id"])).condition
    condition = sql.SQL("{} and event_name = any({})").format(of_assets, [*_PAYERS, *_PAYEES])
    events = _read(connection, EVENTS, condition, "tx_hash", "event_name", "topics", "value")
    before, after = (pl.col(name).cast(pl.Int128).fill_null(0) for name in ("previous_amount", "amount"))
    entries = pl.concat([_movements(events), changes.select(*_BALANCE, amount=before - after)])
    # An issuer has no trustline to its own asset, and contracts and pools keep their balances elsewhere.
    has_entry = pl.col("holder").str.starts_with("G") & ~pl.col("asset").str.ends_with(pl.col("holder"))
    totals = entries.join(assets, on="contract_id").filter(has_entry).group_by(_BALANCE).agg(pl.sum("amount"))
    unbalanced = Ranges.of(totals.filter(pl.col("amount") != 0)["ledger"])
    return unbalanced and unbalanced & _ledgers_with_classic_events(connection, scope, events)


def _movements(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the signed amount that each event moves for each address. A refund is a fee with a negative amount."""
    name, amount = pl.col("event_name"), pl.coalesce(value().i128(), value().field("amount").i128())
    # Before protocol 23, a mint or a clawback names the admin first. The holder always comes just before the asset.
    last_party = topic(-2).address()
    payer = pl.when(name == "clawback").then(last_party).otherwise(topic(1).address())
    return pl.concat(
        events.filter(name.is_in(names)).select("ledger", "contract_id", holder=holder, amount=signed)
        for names, holder, signed in ((_PAYERS, payer, 0 - amount), (_PAYEES, last_party, amount))
    )


def _ledgers_with_classic_events(connection: Connection, scope: Scope, events: pl.DataFrame) -> Ranges:
    """Returns the ledgers that have a fee's event or a classic operation's, and in which every transaction paid a fee.

    Only a simulated ledger has a transaction that paid none, and its events need not move any balance.
    """
    transactions = _read(
        connection, TRANSACTIONS, Scope(scope.span).condition, "tx_hash", "fee_charged", "operation_types"
    )
    types = pl.col("operation_types")
    classic = transactions.filter(~types.str.contains("invoke_host_function"))["tx_hash"]
    with_classic = events.filter((pl.col("event_name") == "fee") | pl.col("tx_hash").is_in(classic.implode()))
    simulated = transactions.filter((pl.col("fee_charged") == "0") | types.is_null())
    return Ranges.of(with_classic["ledger"].unique()) - Ranges.of(simulated["ledger"].unique())


def _read(connection: Connection, table: TableSpec, condition: sql.Composable, *names: str) -> pl.DataFrame:
    """Returns the ledger, the contract and these columns of the table's rows that meet the condition."""
    columns = [column for column in table.stored_columns if column.name in ("ledger", "contract_id", *names)]
    return wire.read_frame(
        connection, columns, sql.SQL("select * from {} where {}").format(physical(table.name), condition)
    )
