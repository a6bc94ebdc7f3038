"""Tells whether a balance is archived.

An eviction changes the storage entry and not the amount, so `balances` has no row for it. The `state` plugin's tables
do. Without them, no balance shows as archived.
"""

import base64
import hashlib

from lumen_etl.plugin import Settings
from lumen_etl.plugin.api import Row, TableReader
from lumen_plugins.serving.storage import ENTRY_RULES

_ENTRIES = "contract_data_latest"
_SCV_SYMBOL, _SCV_VEC, _SCV_ADDRESS = 15, 16, 18
# The XDR that comes before an account's key, and before a contract's hash.
_ADDRESS_PREFIXES = {"G": bytes(8), "C": (1).to_bytes(4)}


def is_archived(reader: TableReader, balance: Row, ledger: int | None) -> bool:
    """Returns whether a row of `balances` was archived at the end of `ledger`, or is now if that is None."""
    if balance["change_type"] == "evicted":  # Version 1 of the table has such rows, and is read until it is rebuilt.
        return True
    contract, key_hash = balance["contract_id"], _balance_key_hash(_key_symbol(reader), balance["holder"])
    columns = ["contract_id", "ledger", "change_type", "ledger_key_hash"]
    entries = reader.find(_ENTRIES, columns, contract_id=contract, key_hash=key_hash, durability="persistent")
    if not entries:
        return False
    newest = entries[0]
    if ledger is not None and newest["ledger"] > ledger:
        earlier = reader.history(_ENTRIES, ENTRY_RULES).versions(newest, 1, ledger)
        return any(row["change_type"] == "evicted" for row in earlier)
    return bool(newest["change_type"] == "evicted" and newest["ledger"] >= balance["ledger"])


def _key_symbol(reader: TableReader) -> bytes:
    """Returns the BALANCE_KEY_SYMBOL that the table was built with, which may differ from this process's."""
    default: str = Settings.model_fields["balance_key_symbol"].default
    return reader.table_settings("balance_changes").get("BALANCE_KEY_SYMBOL", default).encode()


def _balance_key_hash(symbol: bytes, holder: str) -> str:
    """Returns the `key_hash` of `[symbol, holder]`. Importing stellar-sdk to encode it would cost a worker a second."""
    symbol_xdr = _xdr_words(_SCV_SYMBOL, len(symbol)) + symbol + bytes(-len(symbol) % 4)
    address_xdr = b""
    if holder[0] in _ADDRESS_PREFIXES:
        address_xdr = _xdr_words(_SCV_ADDRESS) + _ADDRESS_PREFIXES[holder[0]] + base64.b32decode(holder)[1:33]
    return hashlib.sha256(base64.b64encode(_xdr_words(_SCV_VEC, 1, 2) + symbol_xdr + address_xdr)).hexdigest()


def _xdr_words(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4) for number in numbers)
