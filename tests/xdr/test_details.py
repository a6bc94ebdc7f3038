"""Transactions, calls, trades, balances and lifetimes of the dev network's ledgers."""

from collections import Counter

import pytest
from stellar_sdk import MuxedAccount, StrKey, xdr

from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.testing import (
    INSTANCE_KEY,
    Chain,
    Transaction,
    account,
    balance,
    call,
    contract,
    event,
    evict,
    evict_wasm,
    lifetime,
    payment,
    pool,
    trade,
    transaction,
    transfer,
    wasm_lifetime,
    write,
)
from lumen_etl.testing.accounts import OPENING_BALANCE
from lumen_etl.testing.actions import diagnostic
from lumen_etl.testing.economy import ISSUER, USDC, USDC_ASSET, XLM, simulated_transactions
from lumen_etl.testing.showcase import Showcase
from lumen_etl.xdr.definitions import definitions
from lumen_etl.xdr.versions import KNOWN_TAGS
from tests.support import oracle
from tests.support.details import assert_details_equal_the_sdk, scanned

ALICE, BOB, RELAYER = map(account, ("alice", "bob", "relayer"))
TOKEN, ROUTER, WALLET = map(contract, ("token", "router", "wallet"))
LONG_ASSET, CODE = f"LONGERCODE:{ISSUER}", b"\7" * 32


def metas_of(chain):
    return [chain.meta(sequence) for sequence in range(chain.first, chain.latest + 1)]


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def rows_after(*items, **options):
    """Returns the rows of one ledger, which are checked against the oracle under every filter."""
    chain = Chain(**options)
    chain.close(*items)
    return assert_details_equal_the_sdk(metas_of(chain), chain.network)


def demo_chain(count):
    chain, showcase = Chain(), Showcase()
    for ledger in range(2, 2 + count):
        chain.close(*simulated_transactions(ledger), *showcase.transactions(ledger))
    return chain


def every_kind():
    chain, muxed = Chain(), MuxedAccount(BOB, 5).account_muxed
    inner = [call(TOKEN, "balance", ALICE, result=9), call(TOKEN, "burn", error=2), call(WALLET, "f", [1, 2], {"a": 1})]
    swap = call(ROUTER, "swap", ALICE, 5, result=[1], signers=[ALICE, WALLET, WALLET], calls=inner)
    effects = event(TOKEN, ["hello"]), write(TOKEN, "key", 1), lifetime(TOKEN, "key", 50, created=True)
    chain.close(
        transaction(swap, *effects, source=ALICE, fee=900, fee_account=RELAYER),
        call(ROUTER, "swap", error=3, calls=[call(TOKEN, "transfer", error=3)]),
    )
    chain.close(
        transaction(payment(ALICE, muxed, 5), trade(muxed, ALICE, "native", 8, LONG_ASSET, 2), memo=b"\1" * 32),
        transaction(trade(BOB, pool("p"), USDC_ASSET, 4, "native", 16), memo="text", fee_account=muxed),
        transaction(payment(ISSUER, BOB, 1, USDC_ASSET), memo=2**64 - 1, failed=True),
    )
    chain.close(
        *(balance(RELAYER, None), balance(BOB, None, LONG_ASSET), wasm_lifetime(CODE, 70)),
        *(lifetime(ROUTER, 1, None, temporary=True), evict(TOKEN, "key"), evict_wasm(bytes(32))),
    )
    return chain


def test_every_kind_of_row_equals_the_sdk():
    chain = every_kind()
    assert all(assert_details_equal_the_sdk(metas_of(chain), chain.network).values())


def test_the_demo_equals_the_sdk_and_its_events_sum_to_its_balance_changes():
    chain = demo_chain(40)
    found, sums = assert_details_equal_the_sdk(metas_of(chain), chain.network), Counter()
    signs = {"transfer": (-1, 1), "mint": (1,), "burn": (-1,), "fee": (-1,)}
    for row in oracle.of_chain(chain, contracts=(XLM, USDC)):
        for holder, sign in zip(row["decoded_topics"][1:], signs[row["event_name"]], strict=False):
            sums[row["ledger"], row["contract_id"], holder] += sign * int(row["decoded_value"])
    assert {place: gain for place, gain in sums.items() if gain and place[2].startswith("G")} == {
        (row["ledger"], row["contract_id"], row["holder"]): row["amount"] - row["previous_amount"]
        for row in found["account_changes"]
    }
    assert {row["venue"] for row in found["trades"]} == {"order_book", "pool"}


def test_a_transaction_has_its_source_memo_and_fee_bump():
    found = rows_after(
        transaction(call(TOKEN, "f"), source=ALICE, memo="rent", fee=700, fee_account=BOB),
        transaction(payment(ALICE, BOB, 5), payment(BOB, ALICE, 1), memo=7, failed=True),
    )
    names = "source_account", "fee_account", "result_code", "fee_charged", "memo", "operation_types"
    assert columns(found["transactions"], *names) == [
        (ALICE, BOB, "tx_fee_bump_inner_success", 700, "rent", ["invoke_host_function"]),
        (ALICE, ALICE, "tx_failed", 200, "7", ["payment", "payment"]),
    ]
    assert {row["holder"]: row["amount"] - OPENING_BALANCE for row in found["account_changes"]} == {
        ALICE: -200,
        BOB: -700,
    }


def test_a_trade_is_told_from_the_takers_side():
    found = rows_after(
        trade(ALICE, BOB, "native", 100, USDC_ASSET, 25, offer_id=7), trade(BOB, ALICE, "native", 0, USDC_ASSET, 0)
    )
    names = "taker", "maker", "sell_token", "sell_amount", "buy_token", "buy_amount", "offer_id"
    assert columns(found["trades"], *names) == [(ALICE, BOB, XLM, 100, USDC, 25, 7)]


def test_a_balance_is_its_net_change_in_the_ledger():
    chain = Chain()
    chain.close(balance(ALICE, 5, USDC_ASSET), balance(ALICE, 9, USDC_ASSET), balance(BOB, 1), balance(BOB, None))
    chain.close(balance(ALICE, 2, USDC_ASSET), balance(ALICE, 9, USDC_ASSET))
    chain.close(balance(ALICE, None, USDC_ASSET))
    rows = assert_details_equal_the_sdk(metas_of(chain), chain.network)["account_changes"]
    assert columns(rows, "ledger", "holder", "previous_amount", "amount") == [(2, ALICE, None, 9), (4, ALICE, 9, None)]


def test_the_longest_extension_in_a_ledger_wins():
    created = lifetime(TOKEN, INSTANCE_KEY, 10, created=True)
    found = rows_after(created, lifetime(TOKEN, INSTANCE_KEY, 90), lifetime(TOKEN, INSTANCE_KEY, 50), evict_wasm(CODE))
    assert columns(found["lifetime_changes"], "contract_id", "change_type", "live_until_ledger", "wasm_hash") == [
        (TOKEN, "created", 90, None),
        ("", "evicted", None, CODE.hex()),
    ]


def failures(found):
    rows = found["calls"]
    return [(row["depth"], row["successful"], row["error"] and row["error"]["code"], row["raised_by"]) for row in rows]


def test_an_error_belongs_to_the_contract_that_raised_it():
    fails, works = call(TOKEN, "transfer", error=3), call(WALLET, "f")
    passed_on = rows_after(call(ROUTER, "swap", error=3, calls=[works, fails]))
    assert failures(passed_on) == [(0, False, 3, TOKEN), (1, False, None, None), (1, False, 3, TOKEN)]
    caught = rows_after(call(ROUTER, "swap", calls=[fails, works]))
    assert failures(caught) == [(0, True, None, None), (1, False, 3, TOKEN), (1, True, None, None)]
    caught_and_raised_anew = rows_after(call(ROUTER, "swap", error=3, calls=[fails, works]))
    assert failures(caught_and_raised_anew) == [(0, False, 3, ROUTER), (1, False, 3, TOKEN), (1, False, None, None)]


def test_a_wallet_that_refuses_its_own_call_keeps_both_errors():
    refusal = xdr.SCVal(xdr.SCValType.SCV_ERROR, error=xdr.SCError(xdr.SCErrorType.SCE_CONTRACT, xdr.Uint32(110)))
    denial = xdr.SCVal(
        xdr.SCValType.SCV_ERROR, error=xdr.SCError(xdr.SCErrorType.SCE_AUTH, code=xdr.SCErrorCode.SCEC_INVALID_ACTION)
    )
    reports = [
        diagnostic(None, ["fn_call", StrKey.decode_contract(WALLET), "add_signer"]),
        diagnostic(WALLET, ["fn_call", StrKey.decode_contract(WALLET), "__check_auth"]),
        diagnostic(WALLET, ["error", refusal], "failing with contract error"),
        diagnostic(WALLET, ["error", denial], ["failed account authentication with error", WALLET, refusal]),
        diagnostic(None, ["host_fn_failed", denial]),
    ]
    made = transaction(call(WALLET, "add_signer"), failed=True)
    made.meta.v4.diagnostic_events = [xdr.DiagnosticEvent(False, report) for report in reports]
    assert failures(rows_after(made)) == [(0, False, "InvalidAction", WALLET), (1, False, 110, WALLET)]


def test_a_contract_cannot_forge_the_hosts_reports():
    made = transaction(call(TOKEN, "f"))
    forged = event(TOKEN, ["fn_call", StrKey.decode_contract(WALLET), "steal"])
    made.meta.v4.diagnostic_events.insert(1, xdr.DiagnosticEvent(True, forged))
    assert columns(rows_after(made)["calls"], "contract_id", "function") == [(TOKEN, "f")]


@pytest.mark.parametrize("error", [None, 3])
def test_without_diagnostics_only_the_outermost_call_is_known(error):
    found = rows_after(call(ROUTER, "swap", error=error, calls=[call(TOKEN, "transfer")]), diagnostics=False)
    assert failures(found) == [(0, not error, None, None)]
    assert columns(found["ledgers"], "has_diagnostics") == [(False,)]


def test_a_transaction_made_from_meta_has_no_envelope():
    chain = Chain()
    chain.close(Transaction(transaction(transfer(TOKEN, ALICE, BOB, 1)).meta, hash=CODE), payment(ALICE, BOB, 1))
    rows = scanned(metas_of(chain), chain.network)["transactions"]
    assert (rows[0]["tx_hash"], columns(rows, "source_account")) == (CODE, [(None,), (ALICE,)])


@pytest.mark.parametrize("contracts", [(), [TOKEN]])
def test_a_failed_call_is_not_lost_under_the_wrong_network(contracts):
    chain = Chain(diagnostics=False)
    chain.close(call(TOKEN, "f", error=1))
    with pytest.raises(XdrError, match="not of testnet"):
        scanned(metas_of(chain), Network.named("testnet"), contracts)


def test_a_deep_stack_of_calls_that_never_return():
    made, depth = transaction(call(TOKEN, "f"), failed=True), 20_000
    entered = xdr.DiagnosticEvent(False, diagnostic(TOKEN, ["fn_call", StrKey.decode_contract(TOKEN), "f"]))
    made.meta.v4.diagnostic_events[1:2] = [entered] * depth
    chain = Chain()
    chain.close(made)
    assert failures(scanned(metas_of(chain), chain.network)) == [
        (level, False, "ExceededLimit", TOKEN) for level in range(depth + 1)
    ]


def test_six_thousand_transactions_with_more_assets_than_the_table_starts_with():
    chain, assets = Chain(), [f"LONGCODE{number:04}:{ISSUER}" for number in range(1100)]
    payments = [payment(ISSUER, ALICE, 1 + number, asset) for number, asset in enumerate(assets)]
    chain.close(*payments, *[transaction(source=BOB)] * 4900)
    found = scanned(metas_of(chain), chain.network)
    assert [row["source_account"] for row in found["transactions"]] == [ISSUER] * 1100 + [BOB] * 4900
    gains = {row["asset"]: row["amount"] - OPENING_BALANCE for row in found["account_changes"]}
    assert gains == {"native": -110_000} | {asset: 1 + number for number, asset in enumerate(assets)}


def test_the_scanner_knows_every_arm_of_the_installed_sdk():
    for name, tags in KNOWN_TAGS.items():
        if "." not in name:
            assert sorted(tag for tag, _ in definitions()[name].arms) == list(tags), name
