"""Compares what a round has left with a clean run."""

import json

import polars as pl

from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.status import read_table_statuses
from lumen_etl.store.locators import locator_index
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing.economy import TOKEN, USDC
from tests.support import fold_consumer
from tests.support.rollups import miscounted_rollups

_EVENT = "event_id", "contract_id", "tx_hash", "decoded_topics", "decoded_value"
_TRANSFER = "event_id", "contract_id", "from_addr", "to_addr", "amount"
# By name: a subscription's terms, and the columns that are compared.
WEBHOOKS = {
    "events": ({}, _EVENT),
    "transfers": ({"kind": "table", "table": "transfers"}, _TRANSFER),
    "two-tokens": ({"kind": "table", "table": "transfers", "contract_ids": [TOKEN, USDC]}, _TRANSFER),
}


def summary(webhook, row):
    values = [str(row[name]) if name == "amount" else row[name] for name in WEBHOOKS[webhook][1]]
    return json.dumps(values, sort_keys=True)


def differences(scenario, clean, site, sink, received, consumed_from):
    expected, found = clean.dump(), site.dump()
    yield from _tables(scenario, site, expected, found)
    with connect(site.url) as connection:
        for tx_hash, ledger in {(bytes.fromhex(row["tx_hash"]), row["ledger"]) for row in found["events"]}:
            key, size = locator_index.transaction_key(tx_hash), scenario.partition_ledgers
            if not any(ledger in own.ledgers for own in locator_index.locate(connection, [[key]], ALL_LEDGERS, size)):
                yield f"the locator of ledger {ledger}"
        for row in found["transactions"]:
            key = locator_index.column_key("transactions", "tx_hash", bytes.fromhex(row["tx_hash"]), None)
            located = locator_index.locate(connection, [[key]], ALL_LEDGERS, scenario.partition_ledgers)
            if not any(row["ledger"] in own.ledgers for own in located):
                yield f"the locator of a transaction in ledger {row['ledger']}"
    yield from _sink(clean, sink, consumed_from)
    for name, (terms, _) in WEBHOOKS.items():
        contracts, rows = terms.get("contract_ids"), expected[terms.get("table", "events")]
        sent = {summary(name, row) for row in rows if not contracts or row["contract_id"] in contracts}
        if odd := sorted(received[name] ^ sent):
            yield f"the webhooks of {name} ({len(odd)}, such as {odd[0][:40]})"
    if not scenario.retention:
        yield from (f"the rollup {name} by {grain}" for name, grain in miscounted_rollups(site.url))
        dumped = pl.read_parquet(site.folder / "dumps/transfers").to_dicts()
        if sorted(summary("transfers", row) for row in dumped) != sorted(
            summary("transfers", row) for row in expected["transfers"]
        ):
            yield "the dump"


def _tables(scenario, site, expected, found):
    """Under retention, a table of history is compared where it is held, and a latest table everywhere."""
    with connect(site.url) as connection:
        statuses = {status.spec.name: status for status in read_table_statuses(connection)}
    for spec in (spec for spec in site.catalog.specs if spec.public):
        standing, rows = statuses[spec.name], expected[spec.name]
        if standing.gaps:
            yield f"gaps in {spec.name}"
        if scenario.retention and not spec.latest_of:
            rows = [row for row in rows if standing.states.held.span_of(row["ledger"])]
            newest = standing.states.held.span_of(scenario.chain.latest)
            if not newest or newest.size < scenario.retention:
                yield f"the retention of {spec.name}"
        if scenario.retention and spec.name in ("contract_data_latest", "balances", "lifetimes"):
            # Retention may drop the row that says a key was removed, once it has dropped that ledger.
            pruned = [row for row in rows if not standing.states.held.span_of(row["ledger"])]
            gone = [row for row in pruned if row["change_type"] == "removed" and row not in found[spec.name]]
            rows = [row for row in rows if row not in gone]
        if rows != found[spec.name]:
            yield f"table {spec.name}"
    # A contract's versions are left out, since they also hold what RPC said of it, whenever it was asked.
    if not scenario.retention:
        yield from (name for name in ("summaries", "contracts", "total") if expected[name] != found[name])


def _sink(clean, sink, first):
    def same(own, theirs):
        return sorted(sink.query(own), key=repr) == sorted(clean.query(theirs), key=repr)

    moves = "select ledger, contract_id, from_addr, to_addr, amount from "
    if not same(moves + "moves", moves + f"transfers where ledger >= {first}"):
        yield "the sink's rows"
    folded = f"""select contract_id, holder, sum(change) as amount from transfers, {fold_consumer.SIDES}
                 where holder is not null and ledger >= {first} group by 1, 2 having sum(change) <> 0"""
    if not same("select * from holdings where amount <> 0", folded):
        yield "the sink's balances"
