"""Tables that between them use every kind of input."""

import polars as pl

from lumen_etl.plugin import Address, Amount, Integer, key, latest, table, value
from lumen_plugins.transfers import transfers


@table(columns=[Address("holder"), Amount("amount")])
def mint_records(changes):
    return changes.select("change_id", holder=key().item(1).address(), amount=value().i128())


@table(events="SoroswapPair", columns=[Address("token")], key="token")
def swapped_tokens(events, operation_events):
    paid = operation_events.filter(event_name="transfer").select("operation_id", token="contract_id")
    return events.join(paid, on="operation_id")


@table(events="mint", columns=[Integer("writes")])
def mint_writes(events, operation_changes):
    return events.join(operation_changes.group_by("operation_id").agg(writes=pl.len()), on="operation_id")


@table(columns=[Amount("amount")], indexes=["amount"])
def large_transfers(transfers):
    return transfers.filter(pl.col("amount") > 10**8)


last_receipts = latest("last_receipts", of=transfers, key=["contract_id", "to_addr"])

ALL_TABLES = [transfers, mint_records, swapped_tokens, mint_writes, large_transfers, last_receipts]
