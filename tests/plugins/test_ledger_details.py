"""Tests the built-in tables that are made from transactions, account balances and lifetimes."""

from stellar_sdk import scval

from lumen_etl.testing import (
    INSTANCE_KEY,
    Chain,
    account,
    balance,
    call,
    contract,
    event,
    evict,
    lifetime,
    payment,
    rows_of,
    trade,
    transaction,
    wasm_lifetime,
    write,
    write_lake,
)
from tests.store.test_bounded_growth import prune_to

ALICE, BOB, TOKEN = account("alice"), account("bob"), contract("token")
USD = f"USD:{account('issuer')}"


def picked(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_accounts_balances_are_rows_beside_those_in_storage():
    changes = [balance(ALICE, 70, USD), write(TOKEN, ["Balance", ALICE], 5), balance(ALICE, None, USD)]
    usd = Chain().network.asset_contract(USD)
    assert picked(
        rows_of("balance_changes", *changes, balance(ALICE, 0, USD)), "contract_id", "amount", "change_type"
    ) == [
        (usd, 70, "created"),
        (TOKEN, 5, "updated"),
        (usd, None, "removed"),
        (usd, 0, "created"),
    ]


def test_a_transfer_has_the_type_of_its_operation_and_of_its_muxed_id():
    mixed = transaction(payment(ALICE, BOB, 5), trade(ALICE, BOB, "native", 100, USD, 25))
    assert picked(rows_of("transfers", mixed), "amount", "operation_type", "to_muxed_id_type") == [
        (5, "payment", None),
        (100, "path_payment_strict_send", None),
        (25, "path_payment_strict_send", None),
    ]
    ids = [scval.to_uint64(7), scval.to_string("7"), b"\7" * 32]
    events = [event(TOKEN, ["transfer", ALICE, BOB], {"amount": 1, "to_muxed_id": one}) for one in ids]
    rows = rows_of("transfers", transaction(call(TOKEN, "pay"), *events))
    assert picked(rows, "operation_type", "to_muxed_id_type") == [
        ("invoke_host_function", kind) for kind in ("id", "text", "hash")
    ]


def test_only_a_signer_behind_a_relayer_gets_a_row():
    sent = [transaction(call(TOKEN, "pay", signers=signers), source=BOB) for signers in ([ALICE, BOB], [BOB], [])]
    assert picked(rows_of("call_signers", *sent), "signer", "caller") == [(ALICE, BOB)]


def test_lifetimes_keeps_each_entrys_newest():
    changes = [
        lifetime(TOKEN, INSTANCE_KEY, 50, created=True),
        lifetime(TOKEN, ["Old"], 4, created=True),
        wasm_lifetime(b"\1" * 32, 90),
        lifetime(TOKEN, INSTANCE_KEY, 70),
        evict(TOKEN, ["Old"]),
    ]
    columns = "contract_id", "entry_type", "key", "wasm_hash", "live_until_ledger", "expiry_ledger"
    assert picked(rows_of("lifetimes", *changes), *columns) == [
        ("", "code", None, "01" * 32, 90, 91),
        (TOKEN, "instance", None, None, 70, 71),
        (TOKEN, "data", ["Old"], None, None, 6),
    ]


def test_retention_drops_closed_trustlines_and_removed_lifetimes(site):
    chain = Chain()
    chain.close(balance(BOB, 9, USD), balance(ALICE, None, USD), lifetime(TOKEN, ["Kept"], 900, created=True))
    chain.close(balance(ALICE, 1, USD), lifetime(TOKEN, ["Brief"], 9, created=True, temporary=True))
    chain.close(balance(ALICE, None, USD), evict(TOKEN, ["Brief"], temporary=True))
    chain.close_empty(60)
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    assert [len(site.rows(table)) for table in ("balances", "lifetimes")] == [2, 2]
    prune_to(site, 40)
    assert picked(site.rows("balances"), "holder", "amount") == [(BOB, 9)]
    assert picked(site.rows("lifetimes"), "live_until_ledger") == [(900,)]
