"""Turns the details of some scanned ledgers into Polars frames, one for each input that plugins can name.

Every frame is in chain order. It starts with `ledger`, `position`, `ledger_closed_at`, `contract_id` and `tx_hash`.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import polars as pl
import pyarrow as pa

from lumen_etl.chain.headers import Header
from lumen_etl.chain.positions import INDEX_BITS, OPERATION_BITS
from lumen_etl.native.jit import Ints
from lumen_etl.native.matching import first_equal
from lumen_etl.native.slices import Slices, address_of, new_buffer
from lumen_etl.xdr import render, tags
from lumen_etl.xdr.details import rows, transactions
from lumen_etl.xdr.details.balances import ABSENT
from lumen_etl.xdr.details.codes import call_codes, enum_names
from lumen_etl.xdr.details.scanner import Details
from lumen_etl.xdr.identifiers import contract_addresses
from lumen_etl.xdr.records import DURABILITIES

_TIMESTAMP = pl.Datetime("us", "UTC")
_CONTRACT_DATA = (6).to_bytes(4)
_EMPTY_TEXT, _NO_BYTES = pl.Series([""]), pl.Series([None], dtype=pl.Binary)
_VENUES = pl.Series(["order_book", "pool"])
# One address can sign several authorizations of a transaction.
_SIGNERS = pl.col("signers").str.strip_chars("[]").str.split(",").list.unique(maintain_order=True).list.join(",")
_TIDY_CALLS = [
    ("[" + _SIGNERS + "]").alias("signers"),
    pl.col("error").str.strip_prefix('{"error":').str.replace(r"\}\}$", "}"),
]


def detail_frames(headers: Sequence[Header], details: Sequence[Details]) -> dict[str, pl.DataFrame]:
    """Returns, by name, the frames that these ledgers were scanned for."""
    payloads = [ledger.payload for ledger in details]
    payload = np.concatenate(payloads, out=new_buffer(sum(map(len, payloads))))
    table = np.concatenate([ledger.rows for ledger in details])
    owners = np.repeat(np.arange(len(details)), [len(ledger.rows) for ledger in details])
    table[:, rows.PAYLOAD] += np.cumsum([address_of(payload), *map(len, payloads)])[owners]
    ledgers = _ledgers(headers, details)
    names = details[0].frames
    frames = {"ledgers": ledgers} if "ledgers" in names else {}
    if "lifetime_changes" in names:
        frames["lifetime_changes"] = _lifetime_changes(ledgers, details)
    for name, (kind, field_count, build) in _BUILDERS.items():
        if name not in names:
            continue
        chosen = table[:, rows.KIND] == kind
        columns = np.ascontiguousarray(table[chosen].T)
        starts = columns[rows.PAYLOAD]
        every_field = Slices(starts, starts, payload).fields(np.full(len(starts), field_count))
        addresses, sizes = (
            part.reshape(-1, field_count).T.copy() for part in (every_field.addresses, every_field.sizes)
        )
        fields = [Slices(*field, payload) for field in zip(addresses, sizes, strict=True)]
        numbers = columns[rows.FIRST_NUMBER : rows.THIRD_NUMBER + 1]
        frames[name] = _placed(ledgers, owners[chosen], columns[rows.POSITION]).hstack(build(numbers, fields))
    return frames


def touch_frame(headers: Sequence[Header], details: Sequence[Details]) -> pl.DataFrame:
    """Returns the `ledger` and `position` of each transaction with each `contract_id` that it called or touched.

    A filter for that contract keeps that transaction. The ledgers must have been scanned without a filter.
    """
    touches = np.concatenate([ledger.touches for ledger in details])
    sequences = np.array([header.sequence for header in headers], np.int32)
    hashes = np.ascontiguousarray(touches[:, 1:]).view("V32").reshape(-1)
    addresses = address_of(hashes) + 32 * np.arange(len(hashes))
    return pl.DataFrame(
        {
            "ledger": np.repeat(sequences, [len(ledger.touches) for ledger in details]),
            "position": touches[:, 0] + 1 << OPERATION_BITS + INDEX_BITS,
            "contract_id": contract_addresses(Slices(addresses, np.full(len(hashes), 32), hashes)),
        }
    )


def _placed(ledgers: pl.DataFrame, owners: Ints, positions: Ints) -> pl.DataFrame:
    """Returns the first three columns of a frame. `owners` has each row's index in `ledgers`."""
    indexes = _indexes(owners)
    columns = ledgers["ledger"][indexes], pl.Series("position", positions), ledgers["ledger_closed_at"][indexes]
    return pl.DataFrame(columns)


def _ledgers(headers: Sequence[Header], details: Sequence[Details]) -> pl.DataFrame:
    closed_at = pl.Series([(header.close_time or 0) * 1_000_000 for header in headers], dtype=pl.Int64).cast(_TIMESTAMP)
    return pl.DataFrame(
        {
            "ledger": pl.Series([header.sequence for header in headers], dtype=pl.Int32),
            "position": np.zeros(len(headers), np.int64),
            "ledger_closed_at": closed_at,
            "contract_id": _EMPTY_TEXT.new_from_index(0, len(headers)),
            "tx_hash": _NO_BYTES.new_from_index(0, len(headers)),
            "closed_at": closed_at,
            "hash": pl.Series([(header.hash or b"").hex() for header in headers]),
            "protocol": pl.Series([header.protocol for header in headers], dtype=pl.Int64),
            "transaction_count": pl.Series([ledger.transaction_count for ledger in details], dtype=pl.Int64),
            "has_diagnostics": pl.Series([ledger.has_diagnostics for ledger in details]),
        }
    )


def _lifetime_changes(ledgers: pl.DataFrame, details: Sequence[Details]) -> pl.DataFrame:
    changes = [change for ledger in details for change in ledger.lifetimes]
    owners = np.repeat(np.arange(len(details)), [len(ledger.lifetimes) for ledger in details])
    schema = {"contract": pl.Binary, "durability": pl.String, "key": pl.Binary, "wasm_hash": pl.String}
    keys = pl.DataFrame([_parts_of_key(change.ledger_key) for change in changes], schema, orient="row")
    return _placed(ledgers, owners, np.array([change.position for change in changes], np.int64)).with_columns(
        contract_id=contract_addresses(Slices.of(keys["contract"])),
        tx_hash=pl.Series([change.tx_hash for change in changes], dtype=pl.Binary),
        change_type=pl.Series([change.change_type for change in changes], dtype=pl.String),
        ledger_key_hash=pl.Series([change.ledger_key_hash.hex() for change in changes], dtype=pl.String),
        live_until_ledger=pl.Series([change.live_until for change in changes], dtype=pl.Int64),
        **{name: keys[name] for name in ("durability", "key", "wasm_hash")},
    )


def _parts_of_key(ledger_key: bytes) -> tuple[bytes | None, str, bytes | None, str | None]:
    """Returns the contract hash, durability, storage key and WASM hash in a LedgerKey. WASM has no contract."""
    if ledger_key.startswith(_CONTRACT_DATA):
        return ledger_key[8:40], DURABILITIES[ledger_key[-1] != 0], ledger_key[40:-4], None
    return None, "persistent", None, ledger_key[4:].hex()


def _indexes(numbers: Ints) -> pl.Series:
    """Returns row numbers at the type with which Polars takes rows most quickly."""
    return pl.Series(numbers.astype(np.uint32))


def _named(values: Ints, names: dict[int, str]) -> pl.Series:
    """Returns the name of each value, or null if it has none."""
    numbers, texts = _lookup_table(tuple(names.items()))
    places = np.searchsorted(numbers, values) % len(numbers)
    return texts[_indexes(np.where(numbers[places] == values, places, len(numbers)))]


@cache
def _lookup_table(names: tuple[tuple[int, str], ...]) -> tuple[Ints, pl.Series]:
    """Returns the numbers in order, and their names followed by a null."""
    numbers, texts = zip(*sorted(names), strict=True)
    return np.array(numbers), pl.Series([*texts, None])


def _addresses(values: Slices) -> pl.Series:
    return render.to_text(values, tags.ADDRESS)


def _unless(values: Ints, absent: int) -> pl.Series:
    """Returns the values as a series in which `absent` is null."""
    return pl.Series(pa.array(values, mask=values == absent))


def _transactions(numbers: Ints, fields: Sequence[Slices]) -> pl.DataFrame:
    code, fee, memo_type = numbers
    tx_hash, contract, source, fee_account, memo, operations = fields
    return pl.DataFrame(
        {
            "contract_id": contract_addresses(contract),
            "tx_hash": tx_hash.binary(),
            "source_account": _addresses(source),
            "fee_account": _addresses(fee_account),
            "successful": (code == 0) | (code == 1),
            "result_code": _named(code, enum_names("TransactionResultCode")),
            "fee_charged": fee,
            "memo_type": _named(memo_type, enum_names("MemoType", "MEMO_")),
            "memo": render.to_text(memo, tags.STRING, tags.U64, tags.BYTES),
            "operation_types": _operation_types(operations),
        }
    )


def _operation_types(operations: Slices) -> pl.Series:
    """Returns each list of operations' types as a JSON array of names. Few lists differ, so each is written once."""
    firsts, places = np.unique(first_equal(operations, operations), return_inverse=True)
    names, lists = enum_names("OperationType"), operations.take(np.maximum(firsts, 0)).binary().to_list()
    texts = [
        "[" + ",".join(f'"{names[kind]}"' for kind in np.frombuffer(xdr, ">i4").tolist()) + "]" if first >= 0 else None
        for first, xdr in zip(firsts.tolist(), lists, strict=True)
    ]
    return pl.Series(texts, dtype=pl.String)[_indexes(places)]


def _calls(numbers: Ints, fields: Sequence[Slices]) -> pl.DataFrame:
    depth, successful, code = numbers
    tx_hash, contract, function, caller, signers, args, result, error, message, raised_by = fields
    return pl.DataFrame(
        {
            "contract_id": contract_addresses(contract),
            "tx_hash": tx_hash.binary(),
            "depth": depth,
            "function": render.to_text(function, tags.SYMBOL, tags.STRING),
            "caller": _addresses(caller),
            "signers": render.to_json(signers),
            "successful": successful != 0,
            "result_code": _named(np.where(depth == 0, code, -999), call_codes()),
            "args": render.to_json(args),
            "result": render.to_json(result),
            "error": render.to_json(error),
            "error_message": render.to_text(message, tags.STRING),
            "raised_by": _addresses(raised_by),
            "args_xdr": args.binary(),
            "result_xdr": result.binary(),
        }
    ).with_columns(_TIDY_CALLS)


def _trades(numbers: Ints, fields: Sequence[Slices]) -> pl.DataFrame:
    sell_amount, buy_amount, offer = numbers
    tx_hash, taker, maker, sell_token, buy_token = fields
    return pl.DataFrame(
        {
            "contract_id": _EMPTY_TEXT.new_from_index(0, len(offer)),
            "tx_hash": tx_hash.binary(),
            "venue": _VENUES[_indexes(offer == transactions.NO_OFFER)],
            "taker": _addresses(taker),
            "maker": _addresses(maker),
            "sell_token": contract_addresses(sell_token),
            "buy_token": contract_addresses(buy_token),
            "sell_amount": sell_amount,
            "buy_amount": buy_amount,
            "offer_id": _unless(offer, transactions.NO_OFFER),
        }
    )


def _account_changes(numbers: Ints, fields: Sequence[Slices]) -> pl.DataFrame:
    amount, previous_amount, _ = numbers
    contract, holder, asset = fields
    return pl.DataFrame(
        {
            "contract_id": contract_addresses(contract),
            "tx_hash": _NO_BYTES.new_from_index(0, len(amount)),
            "holder": _addresses(holder),
            "asset": render.to_text(asset, tags.STRING),
            "amount": _unless(amount, ABSENT),
            "previous_amount": _unless(previous_amount, ABSENT),
        }
    )


# For each frame, this gives the kind of its rows, their number of fields, and the function that names them.
_BUILDERS: dict[str, tuple[int, int, Callable[[Ints, Sequence[Slices]], pl.DataFrame]]] = {
    "transactions": (rows.TRANSACTION, 6, _transactions),
    "calls": (rows.CALL, 10, _calls),
    "trades": (rows.TRADE, 5, _trades),
    "account_changes": (rows.BALANCE, 3, _account_changes),
}
