"""Expected rows of the six detail frames, from stellar-sdk's object model and none of the product's code.

A row is a dict of a frame's columns, with JSON parsed. It may also have the key
`concerns`, the set of contracts under whose filter it is kept; without that key, it is kept under every filter.
"""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cache

from stellar_sdk import Address, Asset, StrKey, scval, xdr

from tests.support import oracle
from tests.support.oracle import decoded

LAST_TRANSACTION = 2**20 - 1
SUCCESSES = ("txSUCCESS", "txFEE_BUMP_INNER_SUCCESS")


def _position(transaction, operation=0, index=0):
    return transaction * 2**43 + operation * 2**31 + index


def _snake(name):
    return re.sub("^(tx|op)(?=[A-Z])", r"\1_", name).lower()


def _address(sc_address):
    return Address.from_xdr_sc_address(sc_address).address


def _account(account):
    """Returns the G address of an AccountID, a MuxedAccount or a bare key."""
    account = getattr(account, "account_id", account)
    account = getattr(account, "med25519", None) or account
    return StrKey.encode_ed25519_public_key(getattr(account, "ed25519", account).uint256)


def _emitter(event):
    return StrKey.encode_contract(event.contract_id.contract_id.hash) if event.contract_id else None


def _asset_name(asset):
    """Returns `native` or `CODE:ISSUER`, and None for a pool share."""
    if issued := asset.alpha_num4 or asset.alpha_num12:
        (code,) = vars(issued.asset_code).values()
        return code.rstrip(b"\0").decode() + ":" + _account(issued.issuer)
    return "native" if asset.type.value == 0 else None


@cache
def token_of(name, passphrase):
    return (Asset.native() if name == "native" else Asset(*name.split(":"))).contract_id(passphrase)


def envelope_hash(envelope, passphrase):
    kind, body = 5 if envelope.fee_bump else 2, (envelope.v0 or envelope.v1 or envelope.fee_bump).tx
    if envelope.v0:
        source = xdr.MuxedAccount(xdr.CryptoKeyType.KEY_TYPE_ED25519, body.source_account_ed25519)
        kind_of_bounds = xdr.PreconditionType(1 if body.time_bounds else 0)
        bounds, ext = xdr.Preconditions(kind_of_bounds, body.time_bounds), xdr.TransactionExt(0)
        body = xdr.Transaction(source, body.fee, body.seq_num, bounds, body.memo, body.operations, ext)
    network_id = hashlib.sha256(passphrase.encode()).digest()
    return hashlib.sha256(network_id + kind.to_bytes(4) + body.to_xdr_bytes()).digest()


def envelopes(ledger):
    if not hasattr(ledger.tx_set, "v1_tx_set"):
        return ledger.tx_set.txs
    found = []
    for phase in ledger.tx_set.v1_tx_set.phases:
        found += [tx for component in phase.v0_components or () for tx in component.txs_maybe_discounted_fee.txs]
        for stage in phase.parallel_txs_component.execution_stages if phase.parallel_txs_component else ():
            found += [tx for cluster in stage.parallel_tx_execution_stage for tx in cluster.dependent_tx_cluster]
    return found


def _entries(changes):
    """Yields each change's kind, with its entry's data or, for a removal, its key."""
    for change in changes:
        kind = change.type.name.removeprefix("LEDGER_ENTRY_").lower()
        yield kind, change.removed if kind == "removed" else getattr(change, kind).data


def _balances(changes):
    """Yields the holder and asset, the kind and the amount of each change to an account or a trustline."""
    for kind, item in _entries(changes):
        held = item.account or item.trust_line
        if held and (asset := _asset_name(held.asset) if item.trust_line else "native"):
            yield (_account(held.account_id), asset), kind, None if kind == "removed" else held.balance.int64


def _listed(owner, name):
    changes = getattr(owner, name, None)
    return changes.ledger_entry_changes if changes else []


class Applied:
    """One transaction of a ledger, with its envelope's parts."""

    def __init__(self, number, applied, envelope):
        self.number, self.hash, self.result = number, applied.result.transaction_hash.hash, applied.result.result
        self.bump = envelope.fee_bump.tx if envelope.fee_bump else None
        self.body = (self.bump.inner_tx.v1 if self.bump else envelope.v0 or envelope.v1).tx
        self.source = _account(self.body.source_account_ed25519 if envelope.v0 else self.body.source_account)
        outer = self.result.result
        self.succeeded = outer.code.name in SUCCESSES
        self.outcome = outer.inner_result_pair.result.result if outer.inner_result_pair else outer
        versioned = applied.tx_apply_processing
        meta = getattr(versioned, f"v{versioned.v}", None) or versioned
        self.soroban = getattr(meta, "soroban_meta", None)
        reports = getattr(meta, "diagnostic_events", None) or getattr(self.soroban, "diagnostic_events", [])
        self.reports = [report.event for report in reports if report.event.type.name == "DIAGNOSTIC"]
        self.events = [event for *_, event in oracle.sited_events(applied, number)]
        self.fees, self.refunds = _listed(applied, "fee_processing"), _listed(applied, "post_tx_apply_fee_processing")
        self.after = _listed(meta, "tx_changes_after")
        during = [change for operation in meta.operations for change in _listed(operation, "changes")]
        self.changes = _listed(meta, "tx_changes") + _listed(meta, "tx_changes_before") + during + self.after
        data = getattr(self.body.ext, "soroban_data", None)
        self.footprint = data.resources.footprint.read_only + data.resources.footprint.read_write if data else []
        self.host_function = self.body.operations[0].body.invoke_host_function_op
        self.invocation = self.host_function and self.host_function.host_function.invoke_contract

    def source_of(self, operation):
        own = self.body.operations[operation].source_account
        return _account(own) if own else self.source


def _claims(tx):
    """Yields the operation, the index and the content of each offer or pool that a transaction's results claim."""
    for operation, result in enumerate(tx.outcome.results or ()):
        for arm in vars(result.tr).values() if result.tr else ():
            success = getattr(arm, "success", None)
            atoms = getattr(success, "offers_claimed", None) or getattr(success, "offers", ())
            for index, atom in enumerate(atoms):
                yield operation, index, atom.v0 or atom.order_book or atom.liquidity_pool


def _trades(tx, passphrase):
    for operation, index, atom in _claims(tx) if tx.succeeded else ():
        if atom.amount_sold.int64 or atom.amount_bought.int64:
            pool = getattr(atom, "liquidity_pool_id", None)
            seller = getattr(atom, "seller_id", None) or getattr(atom, "seller_ed25519", None)
            sell, buy = (token_of(_asset_name(asset), passphrase) for asset in (atom.asset_bought, atom.asset_sold))
            yield {
                "position": _position(tx.number, operation, index),
                "contract_id": "",
                "tx_hash": tx.hash,
                "venue": "pool" if pool else "order_book",
                "taker": tx.source_of(operation),
                "maker": StrKey.encode_liquidity_pool(pool.pool_id.hash) if pool else _account(seller),
                "sell_token": sell,
                "buy_token": buy,
                "sell_amount": atom.amount_bought.int64,
                "buy_amount": atom.amount_sold.int64,
                "offer_id": None if pool else atom.offer_id.int64,
                "concerns": {sell, buy},
            }


@dataclass
class Node:
    """A call in a transaction's tree. `reports` has the errors reported while it was the innermost call."""

    contract: str | None
    function: str = ""
    args: list = field(default_factory=list)
    result: xdr.SCVal | None = None
    inner: list = field(default_factory=list)
    reports: list = field(default_factory=list)


def _tree(tx):
    """Returns the host function's call, with the calls inside it.

    A report is a tuple of an error, its message and the call whose failure it tells of, which is None if it tells of
    none.
    """
    root = Node(_address(tx.invocation.contract_address) if tx.invocation else None)
    stack, has_begun = [root], not tx.invocation
    for event in tx.reports:
        (name, *topics), data, reporter = event.body.v0.topics, event.body.v0.data, _emitter(event)
        name, ended = decoded(name), None
        if name not in ("fn_call", "fn_return", "error", "host_fn_failed"):
            continue
        text = decoded(data.vec.sc_vec[0] if data.vec and data.vec.sc_vec else data)
        if text == "failed account authentication with error" and stack[-1].function == "__check_auth":
            ended = stack.pop()
        while len(stack) > 1 and stack[-1].contract != reporter:
            ended = stack.pop()
        if name == "fn_call" and has_begun:
            args = data.vec.sc_vec if data.vec and len(data.vec.sc_vec) > 1 else [data] * (data != scval.to_void())
            stack[-1].inner.append(Node(StrKey.encode_contract(topics[0].bytes.sc_bytes), decoded(topics[1]), args))
            stack.append(stack[-1].inner[-1])
        elif name == "fn_call":
            has_begun = True
        elif name == "fn_return" and len(stack) > 1:
            stack.pop().result = data
        elif name != "fn_return":
            report = decoded(topics[0])["error"], text if isinstance(text, str) else None
            if ended and not ended.reports:  # The call failed before it could run.
                ended.reports.append((*report, None))
            if text == "contract try_call failed":
                stack[-1].reports.clear()
            else:
                stack[-1].reports.append((*report, ended))
    return root


def _cause(node):
    """Returns the error that ended a call, with the message and the contract of its first report."""
    if not node.reports:
        return None, None, None
    error, first = node.reports[-1][0], len(node.reports) - 1
    while first and node.reports[first - 1][0] == error:
        first -= 1
    _, message, inner = node.reports[first]
    return _cause(inner) if inner and _cause(inner)[0] == error else (error, message, node.contract)


def _call_columns(node, result, has_failed):
    error, message, raised_by = _cause(node) if has_failed else (None, None, None)
    return {
        "contract_id": node.contract,
        "function": node.function,
        "args": [decoded(arg) for arg in node.args],
        "result": result and decoded(result),
        "error": error,
        "error_message": message,
        "raised_by": raised_by,
        "args_xdr": scval.to_vec(node.args).to_xdr_bytes(),
        "result_xdr": result and result.to_xdr_bytes(),
        "concerns": {node.contract},
    }


def _inner_calls(node, caller, depth, took_effect):
    for inner in node.inner:
        successful = took_effect and inner.result is not None
        own = {"depth": depth, "caller": caller, "signers": None, "successful": successful, "result_code": None}
        yield own | _call_columns(inner, inner.result, inner.result is None)
        yield from _inner_calls(inner, inner.contract, depth + 1, successful)


def _signer(credentials, source):
    delegating = credentials.address_with_delegates
    signed = delegating.address_credentials if delegating else credentials.address or credentials.address_v2
    return _address(signed.address) if signed else source


def _result_code(tx):
    if not tx.outcome.results:
        return _snake(tx.outcome.code.name)
    (result,) = tx.outcome.results
    code = result.tr.invoke_host_function_result.code if result.tr else result.code
    return _snake(code.name.removeprefix("INVOKE_HOST_FUNCTION_"))


def _calls(tx):
    root, source = _tree(tx), tx.source_of(0)
    if tx.invocation:
        root.function, root.args = tx.invocation.function_name.sc_symbol.decode(), tx.invocation.args
        yield {
            "position": _position(tx.number),
            "tx_hash": tx.hash,
            "depth": 0,
            "caller": source,
            "signers": list(dict.fromkeys(_signer(entry.credentials, source) for entry in tx.host_function.auth)),
            "successful": tx.succeeded,
            "result_code": _result_code(tx),
        } | _call_columns(root, tx.soroban.return_value if tx.succeeded else None, not tx.succeeded)
    for index, row in enumerate(_inner_calls(root, root.contract or source, 1, tx.succeeded), 1):
        yield row | {"position": _position(tx.number, 0, index), "tx_hash": tx.hash}


def _memo(memo):
    if memo.text is not None:
        return decoded(scval.to_string(memo.text))
    hashed = memo.hash or memo.ret_hash
    return "0x" + hashed.hash.hex() if hashed else str(memo.id.uint64) if memo.id else None


def _touched(tx, passphrase):
    """Returns the contracts that a transaction called, or whose events, storage or asset it involved."""
    every_change = tx.fees + tx.changes + tx.refunds
    stored = [item.contract_data for kind, item in _entries(every_change) if kind != "state"]
    owners = {_address(data.contract) for data in [*stored, *(key.contract_data for key in tx.footprint)] if data}
    assets = {asset for (_, asset), *_ in _balances(every_change)}
    assets |= {_asset_name(asset) for *_, atom in _claims(tx) for asset in (atom.asset_sold, atom.asset_bought)}
    called = {row["contract_id"] for row in _calls(tx)}
    return owners | called | set(map(_emitter, tx.events)) | {token_of(asset, passphrase) for asset in assets}


def _transaction(tx, protocol, passphrase):
    fee = tx.result.fee_charged.int64
    if protocol == 20 and tx.bump and tx.fees:  # The result is wrong, but the payer's balance tells.
        fee = sum(amount if kind == "state" else -amount for _, kind, amount in _balances(tx.fees + tx.after))
    return {
        "position": _position(tx.number),
        "contract_id": _address(tx.invocation.contract_address) if tx.invocation else "",
        "tx_hash": tx.hash,
        "source_account": tx.source,
        "fee_account": _account(tx.bump.fee_source) if tx.bump else tx.source,
        "successful": tx.succeeded,
        "result_code": _snake(tx.result.result.code.name),
        "fee_charged": fee,
        "memo_type": tx.body.memo.type.name.removeprefix("MEMO_").lower(),
        "memo": _memo(tx.body.memo),
        "operation_types": [operation.body.type.name.lower() for operation in tx.body.operations],
        "concerns": _touched(tx, passphrase),
    }


def _account_changes(ledger, txs, passphrase):
    in_order = [change for phase in ("fees", "changes", "refunds") for tx in txs for change in getattr(tx, phase)]
    in_order += [change for upgrade in ledger.upgrades_processing for change in _listed(upgrade, "changes")]
    before, after = {}, {}
    for place, kind, amount in _balances(in_order):
        before.setdefault(place, amount if kind == "state" else None)
        after[place] = amount
    rows = [
        {
            "contract_id": token_of(asset, passphrase),
            "tx_hash": None,
            "holder": holder,
            "asset": asset,
            "amount": amount,
            "previous_amount": before[holder, asset],
            "concerns": {token_of(asset, passphrase)},
        }
        for (holder, asset), amount in after.items()
        if amount != before[holder, asset]
    ]
    rows.sort(key=lambda row: (Address(row["holder"]).key, Address(row["contract_id"]).key))
    return [row | {"position": _position(LAST_TRANSACTION, 0, 2**30 + index)} for index, row in enumerate(rows)]


def _has_lifetime_row(key):
    data = key.contract_data
    return bool(key.contract_code or (data and data.key.type != xdr.SCValType.SCV_LEDGER_KEY_NONCE))


def _lifetime(key, position, tx_hash, kind, live_until):
    data, owner = key.contract_data, _address(key.contract_data.contract) if key.contract_data else ""
    return {
        "position": position,
        "contract_id": owner,
        "tx_hash": tx_hash,
        "change_type": kind,
        "ledger_key_hash": hashlib.sha256(key.to_xdr_bytes()).hexdigest(),
        "live_until_ledger": live_until,
        "durability": data.durability.name.lower() if data else "persistent",
        "key": data.key.to_xdr_bytes() if data else None,
        "wasm_hash": None if data else key.contract_code.hash.hash.hex(),
    } | ({"concerns": {owner}} if data else {})


def _lifetime_changes(ledger, txs):
    writes = [(tx, kind, item.ttl) for tx in txs for kind, item in _entries(tx.changes) if item.ttl and kind != "state"]
    hashes, rows = sorted({ttl.key_hash.hash for *_, ttl in writes}), {}
    for tx, kind, ttl in writes:
        (key, *_) = (key for key in tx.footprint if hashlib.sha256(key.to_xdr_bytes()).digest() == ttl.key_hash.hash)
        live_until = None if kind == "removed" else ttl.live_until_ledger_seq.uint32
        earlier = rows.get(ttl.key_hash.hash.hex())
        extends = kind == "updated" and earlier and earlier["live_until_ledger"]
        if _has_lifetime_row(key) and not (extends and live_until <= earlier["live_until_ledger"]):
            position = _position(tx.number, 0, hashes.index(ttl.key_hash.hash))
            row = _lifetime(key, position, tx.hash, earlier["change_type"] if extends else kind, live_until)
            rows[row["ledger_key_hash"]] = row
    evicted = sorted(filter(_has_lifetime_row, getattr(ledger, "evicted_keys", ())), key=xdr.LedgerKey.to_xdr_bytes)
    for index, key in enumerate(evicted):
        row = _lifetime(key, _position(LAST_TRANSACTION, 0, index), None, "evicted", None)
        rows[row["ledger_key_hash"]] = row
    return sorted(rows.values(), key=lambda row: row["position"])


def details(ledger, passphrase):
    """Returns the rows of each frame by its name, in chain order."""
    header, closed_at = ledger.ledger_header.header, oracle.closed_at(ledger)
    by_hash = {envelope_hash(envelope, passphrase): envelope for envelope in envelopes(ledger)}
    txs = [
        Applied(number, applied, by_hash[applied.result.transaction_hash.hash])
        for number, applied in enumerate(ledger.tx_processing, 1)
    ]
    ran = [tx for tx in txs if tx.host_function and _result_code(tx) in ("success", "trapped")]
    summary = {
        "position": 0,
        "contract_id": "",
        "tx_hash": None,
        "closed_at": closed_at,
        "hash": ledger.ledger_header.hash.hash.hex(),
        "protocol": header.ledger_version.uint32,
        "transaction_count": len(txs),
        "has_diagnostics": all(tx.reports for tx in ran),
    }
    found = {
        "ledgers": [summary],
        "transactions": [_transaction(tx, header.ledger_version.uint32, passphrase) for tx in txs],
        "calls": [row for tx in txs for row in _calls(tx)],
        "trades": [row for tx in txs for row in _trades(tx, passphrase)],
        "account_changes": _account_changes(ledger, txs, passphrase),
        "lifetime_changes": _lifetime_changes(ledger, txs),
    }
    shared = {"ledger": header.ledger_seq.uint32, "ledger_closed_at": closed_at}
    return {name: [shared | row for row in rows] for name, rows in found.items()}


def of_ledgers(metas, passphrase):
    """Returns the rows of each frame by its name, for the XDR of some ledgers."""
    each = [details(oracle.body(meta), passphrase) for meta in metas]
    return {name: [row for frames in each for row in frames[name]] for name in each[0]}


def under_filter(frames, contracts=()):
    """Returns the rows that a filter keeps, without their key `concerns`. No contracts means no filter."""
    return {
        name: [
            {column: value for column, value in row.items() if column != "concerns"}
            for row in rows
            if not contracts or "concerns" not in row or not row["concerns"].isdisjoint(contracts)
        ]
        for name, rows in frames.items()
    }
