"""Tells whether a balance is archived. Its eviction is a change of the storage entry, and not of the amount."""

import base64
import hashlib

from lumen_api.http.replies import Row
from lumen_api.queries.history import History
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import key_bytes
from lumen_etl.config.settings import Settings
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.xdr import tags

_ENTRIES = "contract_data_latest"
# The XDR that comes before an account's key, and before a contract's hash.
_ADDRESS_STARTS = {"G": bytes(8), "C": (1).to_bytes(4)}


class Archival:
    """As of a ledger, or as last known."""

    def __init__(self, reader: Reader, balances: TableSpec, ledger: int | None) -> None:
        self._reader, self._ledger = reader, ledger
        self._entries = History(reader, reader.tables()[_ENTRIES]) if _ENTRIES in reader.tables() else None
        # The table's own setting counts, and not this process's.
        default = Settings.model_fields["balance_key_symbol"].default
        self._symbol = dict(balances.settings).get("BALANCE_KEY_SYMBOL", default).encode()

    def of(self, balance: Row) -> Row:
        # Version 1 of the table has a row for each eviction, and is read until it is rebuilt.
        return {"archived": balance["change_type"] == "evicted" or self._was_evicted(balance)}

    def _was_evicted(self, balance: Row) -> bool:
        query = f"""select ledger, change_type, ledger_key_hash from lumen_rows.{_ENTRIES}
                    where contract_id = %s and key_hash = %s and durability = 'persistent'"""
        contract, key_hash = balance["contract_id"], self._key_hash(balance["holder"])
        if not self._entries or not (found := self._reader.connection.execute(query, [contract, key_hash]).fetchone()):
            return False
        changed_at, change_type, ledger_key_hash = found
        if self._ledger is not None and changed_at > self._ledger:
            newest, identity = {"contract_id": contract, "ledger": changed_at}, {"ledger_key_hash": ledger_key_hash}
            earlier = self._entries.versions(newest, identity, 1, self._ledger)
            return any(row["change_type"] == "evicted" for row in earlier)
        return bool(change_type == "evicted" and changed_at >= balance["ledger"])

    def _key_hash(self, holder: str) -> str:
        """The `key_hash` of `[Balance, holder]`. Importing stellar-sdk for this would cost a worker a second."""
        symbol = _words(tags.SYMBOL, len(self._symbol)) + self._symbol + bytes(-len(self._symbol) % 4)
        address = _words(tags.ADDRESS) + _ADDRESS_STARTS[holder[0]] + key_bytes(holder) if holder[0] in "GC" else b""
        return hashlib.sha256(base64.b64encode(_words(tags.VEC, 1, 2) + symbol + address)).hexdigest()


def _words(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4) for number in numbers)
