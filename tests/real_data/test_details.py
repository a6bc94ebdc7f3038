"""Transactions, calls, trades, balances and lifetimes of recorded ledgers, against stellar-sdk and other indexers."""

import json
from collections import Counter
from decimal import Decimal

import pytest
from stellar_sdk import MuxedAccount, xdr

from lumen_etl.chain.networks import Network
from lumen_etl.errors import XdrError
from lumen_etl.testing import Chain
from tests.real_data.test_real_data import FIRST, LAST, MAINNET, core_stream, json_lines, recorded_sample, unzipped
from tests.support import details_oracle
from tests.support.details import assert_details_equal_the_sdk, scanned
from tests.xdr.test_damaged_details import survive

CORE_TESTS = Network("(V) (;,,;) (V)")
XLM = "CAS3J7GYLGXMF6TDJBBYYSE3HQ6BBSMLNUQ34T6TZMYMW2EVH34XOWMA"
USDC = "CCW67TSZV3SSS2HXMBQ5JFGCKJNXKZM7UQUWUZPUTHXSTZLEO7SJMI75"
FARM = "CDL74RF5BLYR2YBLCCI7F5FB6TPSCLKEJUBSD2RSVWZ4YHF3VMFAIGWA"
ROUTER = "CBQDHNBFBZYE4MKPWBSJOPIYLW4SFSXAXUTSXJN76GNKYVYPCKWC6QUK"
FILTERS = [[XLM], [USDC], [FARM], [ROUTER], [USDC, FARM, ROUTER]]


def test_the_sample_equals_the_sdk_and_has_its_known_totals(real_data):
    found = assert_details_equal_the_sdk(recorded_sample(real_data).metas, MAINNET, FILTERS)
    transactions, outermost = found["transactions"], [row for row in found["calls"] if row["depth"] == 0]
    assert Counter(row["successful"] for row in transactions) == {True: 3743 - 1934, False: 1934}
    assert sum(row["fee_charged"] for row in transactions) == 10_297_674
    assert Counter(row["successful"] for row in outermost) == {True: 307 - 176, False: 176}
    planted = [row for row in outermost if (row["contract_id"], row["function"]) == (FARM, "plant")]
    assert Counter(row["successful"] for row in planted) == {True: 207 - 96, False: 96}
    assert len(found["trades"]) == 962
    began = {(row["holder"], row["asset"]): row["previous_amount"] for row in reversed(found["account_changes"])}
    ended = {(row["holder"], row["asset"]): row["amount"] for row in found["account_changes"]}
    changed = [amount for balance, amount in ended.items() if amount != began[balance]]
    assert (len(changed), changed.count(None)) == (3401, 4)


def test_every_other_ledger_equals_the_sdk(real_data):
    paths = [path for path in real_data.glob("ledgers/*/*.zst") if not FIRST <= int(path.name.split(".")[0]) <= LAST]
    assert len(paths) >= 9
    for path in paths:
        network, filters = (MAINNET, FILTERS) if path.parent.name == "pubnet" else (Network.named("testnet"), None)
        assert_details_equal_the_sdk([unzipped(path)[12:]], network, filters)


def test_every_core_stream_equals_the_sdk(real_data):
    paths, kinds = list(real_data.glob("core-streams*/*.zst")), set()
    assert len(paths) >= 13
    for path in paths:
        found = assert_details_equal_the_sdk(core_stream(path), CORE_TESTS)
        kinds |= {row["change_type"] for row in found["lifetime_changes"]}
    assert kinds == {"created", "updated", "removed", "restored", "evicted"}


@pytest.mark.parametrize("contracts", [(), [FARM], [USDC]])
def test_ledgers_of_another_network_are_refused(real_data, contracts):
    with pytest.raises(XdrError, match="not of testnet"):
        scanned(recorded_sample(real_data).metas, Network.named("testnet"), contracts)


def test_damaged_real_ledgers_give_rows_or_a_clean_error(real_data):
    survive(recorded_sample(real_data).metas[:2], MAINNET, [(), [FARM], [USDC]], 25)
    busiest = [max(core_stream(path), key=len) for path in sorted(real_data.glob("core-streams*/*.zst"))]
    survive(busiest, CORE_TESTS, [()], 30)


def ledger_of(network, transactions, protocol=30):
    """Returns the XDR of a ledger of recorded transactions: tuples of envelope, result, meta and fee changes."""
    chain = Chain(network=network, protocol=protocol)
    ledger = xdr.LedgerCloseMeta.from_xdr_bytes(chain.meta(chain.close()))
    envelopes = []
    for envelope, result, meta, fees in transactions:
        envelopes.append(xdr.TransactionEnvelope.from_xdr(envelope))
        pair = xdr.TransactionResultPair(
            xdr.Hash(details_oracle.envelope_hash(envelopes[-1], network.passphrase)), result
        )
        applied = xdr.TransactionMeta.from_xdr(meta)
        refunds = xdr.LedgerEntryChanges([])
        ledger.v2.tx_processing.append(xdr.TransactionResultMetaV1(xdr.ExtensionPoint(0), pair, fees, applied, refunds))
    component = xdr.TxSetComponent(xdr.TxSetComponentType(0), xdr.TxSetComponentTxsMaybeDiscountedFee(None, envelopes))
    ledger.v2.tx_set.v1_tx_set.phases = [xdr.TransactionPhase(0, [component])]
    return ledger.to_xdr_bytes()


def stroops(amount):
    return int(Decimal(amount) * 10**7)


def test_transactions_and_trades_equal_those_of_stellar_etl(real_data):
    transactions, operations, effects = (
        json_lines(unzipped(real_data / f"expected/stellar-etl/{name}.jsonl.zst"))
        for name in ("transactions", "operations", "effects")
    )
    transactions.sort(key=lambda tx: tx["id"])
    recorded = [
        (
            tx["tx_envelope"],
            xdr.TransactionResult.from_xdr(tx["tx_result"]),
            tx["tx_meta"],
            xdr.LedgerEntryChanges.from_xdr(tx["tx_fee_meta"]),
        )
        for tx in transactions
    ]
    found = scanned([ledger_of(MAINNET, recorded)], MAINNET)
    operations.sort(key=lambda operation: operation["id"])
    assert len(transactions) == 650
    for row, tx in zip(found["transactions"], transactions, strict=True):
        assert row["tx_hash"].hex() == tx["transaction_hash"]
        assert (row["source_account"], row["fee_account"]) == (tx["account"], tx.get("fee_account") or tx["account"])
        assert (row["successful"], row["fee_charged"]) == (tx["successful"], tx["fee_charged"])
        assert f"transactionresultcode{row['result_code'].replace('_', '')}" == tx["transaction_result_code"].lower()
        assert (f"MemoTypeMemo{row['memo_type'].title()}", row["memo"] or "") == (tx["memo_type"], tx["memo"])
        assert row["operation_types"] == [one["type_string"] for one in operations if one["transaction_id"] == tx["id"]]

    def side(details, name):
        code, issuer = details.get(f"{name}_asset_code"), details.get(f"{name}_asset_issuer")
        token = details_oracle.token_of(f"{code}:{issuer}" if code else "native", MAINNET.passphrase)
        return token, stroops(details[f"{name}_amount"])

    # A trade is two effects there, one from each side.
    expected = Counter(
        (effect["address"], details["seller"], details["offer_id"], side(details, "sold"), side(details, "bought"))
        for effect in effects
        if effect["type_string"] == "trade" and (details := effect["details"])
    )
    sides = Counter()
    for row in found["trades"]:
        sold, bought = (row["sell_token"], row["sell_amount"]), (row["buy_token"], row["buy_amount"])
        sides[row["taker"], row["maker"], row["offer_id"], sold, bought] += 1
        sides[row["maker"], row["taker"], row["offer_id"], bought, sold] += 1
    assert sides == expected
    assert sides


def explorer_cases(real_data):
    """Yields StellarExpert's files: the name, the network, a ledger of its transaction, and its effects."""
    networks = [MAINNET, Network.named("testnet"), Network.named("futurenet"), CORE_TESTS]
    for path in sorted(real_data.glob("transactions/*effects/**/*.json")):
        case, network, tx_hash = json.loads(path.read_text()), MAINNET, None
        try:
            result = xdr.TransactionResult.from_xdr(case["result"])
        except (ValueError, EOFError):  # Some files have the result with its hash, which tells their network.
            pair, envelope = (
                xdr.TransactionResultPair.from_xdr(case["result"]),
                xdr.TransactionEnvelope.from_xdr(case["tx"]),
            )
            result, tx_hash = pair.result, pair.transaction_hash.hash
            (network,) = (one for one in networks if details_oracle.envelope_hash(envelope, one.passphrase) == tx_hash)
        recorded = case["tx"], result, case["meta"], xdr.LedgerEntryChanges([])
        ledger = ledger_of(network, [recorded], 20 if path.parent.name == "quirks" else 30)
        listed = [effect for part in case["expected"] or () for effect in (part if isinstance(part, list) else [part])]
        yield path.stem, network, ledger, [effect for effect in listed if "type" in effect]


def asset_named(name):
    """Converts StellarExpert's `XLM` or `CODE-ISSUER-TYPE`."""
    return "native" if name == "XLM" else ":".join(name.split("-")[:2])


def test_every_transaction_of_stellar_expert_agrees(real_data):
    checked = Counter()
    for name, network, ledger, effects in explorer_cases(real_data):
        found = (
            scanned([ledger], network)
            if "fee-refund-bug" in name
            else assert_details_equal_the_sdk([ledger], network, [])
        )
        (tx,), checked = found["transactions"], checked + Counter(effect["type"] for effect in effects)

        def of(kind, effects=effects):
            return [effect for effect in effects if effect["type"] == kind]

        def token(asset, network=network):
            return details_oracle.token_of(asset_named(asset), network.passphrase)

        for fee in of("feeCharged"):
            assert (tx["fee_charged"], tx["fee_account"]) == (int(fee["charged"]), unmuxed(fee["source"])), name
            assert tx["result_code"].startswith("tx_fee_bump") == bool(fee.get("bump")), name

        columns = "taker", "maker", "offer_id", "buy_token", "sell_token", "buy_amount", "sell_amount"
        assert [tuple(row[column] for column in columns) for row in found["trades"]] == [
            (
                unmuxed(fill["source"]),
                fill.get("pool") or fill["seller"],
                int(fill["offer"]) if "offer" in fill else None,
                *map(token, fill["asset"]),
                *map(int, fill["amount"]),
            )
            for fill in of("trade")
        ], name

        if invoked := of("contractInvoked"):
            # There, a constructor of the transaction's own deployment has depth 0 too.
            top = found["calls"][0]["depth"]
            calls = [(row["contract_id"], row["function"], row["depth"] - top) for row in found["calls"]]
            assert calls == [(one["contract"], one["function"], one.get("depth", 0)) for one in invoked], name

        if (errors := of("contractError")) and (failed := [row for row in found["calls"] if row["error"]]):
            code, details = errors[0]["code"], errors[0]["details"]
            assert str(failed[-1]["error"]["code"]) == str(code).removeprefix("scec"), name
            assert failed[-1]["error_message"] == (details if isinstance(details, str) else details[0]), name
            # There, an error is the reporter's, which is the caller if the callee could not even be loaded.
            is_unloaded = "contract instance" in failed[-1]["error_message"]
            assert failed[-1]["caller" if is_unloaded else "raised_by"] == errors[0]["contract"], name
            checked["errors of calls"] += 1

        lifetimes = {row["ledger_key_hash"]: row for row in found["lifetime_changes"]}
        for one in of("setTtl"):
            # A nonce has a lifetime there. It belongs to a signer.
            if row := lifetimes.get(one["keyHash"]):
                assert row["live_until_ledger"] == one["ttl"], name
                assert row["contract_id"] == one.get("owner", row["contract_id"]) or row["wasm_hash"], name
                checked["lifetimes"] += 1

        last = {
            (unmuxed(one["source"]), one["asset"]): one["balance"]
            for one in effects
            if one["type"] in ("accountCredited", "accountDebited") and "balance" in one
        }
        amounts = {(row["holder"], row["asset"]): row["amount"] for row in found["account_changes"]}
        if tx["operation_types"] == ["invoke_host_function"]:  # An effect's balance is the one before the fee's refund.
            last.pop((tx["fee_account"], "XLM"), None)
        for (holder, asset), amount in last.items():
            if amounts.get((holder, asset_named(asset))) is not None:
                assert amounts[holder, asset_named(asset)] == int(amount), name
                checked["balances"] += 1
    least = {"feeCharged": 8, "trade": 10, "contractInvoked": 30, "errors of calls": 3, "lifetimes": 10, "balances": 20}
    assert checked >= Counter(least), checked


def unmuxed(address):
    return MuxedAccount.from_account(address).account_id if address.startswith("M") else address
