"""Tells whether a balance is archived.

An eviction changes the storage entry and not the amount, so `balances` has no row for it. The `state` plugin's tables
do. Without them, no balance shows as archived.
"""

import base64
import hashlib
from collections.abc import Sequence

from lumen_etl.plugin import Settings
from lumen_etl.plugin.api import Row, TableReader
from lumen_plugins.serving.storage import ENTRY_RULES

_ENTRIES = "contract_data_latest"
_DEFAULT_SYMBOL: str = Settings.model_fields["balance_key_symbol"].default
_SCV_SYMBOL, _SCV_VEC, _SCV_ADDRESS = 15, 16, 18
# The XDR that comes before an account's key, and before a contract's hash.
_ADDRESS_PREFIXES = {"G": bytes(8), "C": (1).to_bytes(4)}


def are_archived(reader: TableReader, balances: Sequence[Row], ledger: int | None) -> list[bool]:
    """Returns whether each row of `balances` was archived at the end of `ledger`, or is now if that is None.

    The rows are of one token or of one holder, so a single lookup finds just their storage entries.
    """
    if not balances:
        return []
    symbol = _key_symbol(reader)
    keys = [(balance["contract_id"], _balance_key_hash(symbol, balance["holder"])) for balance in balances]
    contracts, key_hashes = (list(set(column)) for column in zip(*keys, strict=True))
    columns = ["contract_id", "key_hash", "ledger", "change_type", "ledger_key_hash"]
    found = reader.find(_ENTRIES, columns, contract_id=contracts, key_hash=key_hashes, durability="persistent")
    entries = {(entry["contract_id"], entry["key_hash"]): entry for entry in found}
    return [_is_archived(reader, row, entries.get(key), ledger) for row, key in zip(balances, keys, strict=True)]


def _is_archived(reader: TableReader, balance: Row, entry: Row | None, ledger: int | None) -> bool:
    """Returns whether one balance was archived. `entry` is the newest change of its storage entry, if it has one."""
    if balance["change_type"] == "evicted":  # Version 1 of the table has such rows, and is read until it is rebuilt.
        return True
    if entry is None:
        return False
    if ledger is not None and entry["ledger"] > ledger:
        earlier = reader.history(_ENTRIES, ENTRY_RULES).versions(entry, 1, ledger)
        return any(row["change_type"] == "evicted" for row in earlier)
    return bool(entry["change_type"] == "evicted" and entry["ledger"] >= balance["ledger"])


def _key_symbol(reader: TableReader) -> bytes:
    """Returns the BALANCE_KEY_SYMBOL that the table was built with, which may differ from this process's."""
    return reader.table_settings("balance_changes").get("BALANCE_KEY_SYMBOL", _DEFAULT_SYMBOL).encode()


def _balance_key_hash(symbol: bytes, holder: str) -> str:
    """Returns the `key_hash` of `[symbol, holder]`. Importing stellar-sdk to encode it would cost a worker a second."""
    symbol_xdr = _xdr_words(_SCV_SYMBOL, len(symbol)) + symbol + bytes(-len(symbol) % 4)
    address_xdr = b""
    if holder[0] in _ADDRESS_PREFIXES:
        address_xdr = _xdr_words(_SCV_ADDRESS) + _ADDRESS_PREFIXES[holder[0]] + base64.b32decode(holder)[1:33]
    return hashlib.sha256(base64.b64encode(_xdr_words(_SCV_VEC, 1, 2) + symbol_xdr + address_xdr)).hexdigest()


def _xdr_words(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4) for number in numbers)
