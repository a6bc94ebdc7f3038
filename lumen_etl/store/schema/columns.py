"""Defines a column, and the shared columns: those that every table has, whether it is raw or a plugin's.

A table lists only its own columns. `TableSpec` adds the shared ones, so a new table needs no list of them.
"""

from dataclasses import dataclass

from lumen_etl.store.schema.kinds import ColumnKind, KindTraits


@dataclass(frozen=True)
class Column:
    """One column of a table. Its fields are stored in the database, as part of the table spec."""

    name: str
    kind: ColumnKind
    description: str = ""
    is_optional: bool = False
    """Whether the column is null wherever its table's optional inputs are not held. Such columns come last, and adding
    one changes neither the table's version nor the digests of its older rows."""

    @property
    def traits(self) -> KindTraits:
        return self.kind.traits


POSITION = Column(
    "position", ColumnKind.INTEGER, "Orders the rows of a ledger: transaction, operation and index in one number."
)
LEDGER_CLOSED_AT = Column("ledger_closed_at", ColumnKind.TIMESTAMP, "When the ledger closed.")
LEDGER = Column("ledger", ColumnKind.LEDGER, "The ledger's sequence number.")
CONTRACT_ID = Column("contract_id", ColumnKind.ADDRESS, "The contract that emitted the event or owns the entry.")
TX_HASH = Column("tx_hash", ColumnKind.HASH, "The transaction's hash; the outer one for a fee bump.")

ORIGIN = (POSITION, LEDGER_CLOSED_AT, LEDGER, CONTRACT_ID, TX_HASH)
"""The columns that say where on the chain a row came from, in the order in which they are stored.

The widest come first, so that PostgreSQL needs no padding between them. Row digests depend on this order.
"""

SHOWN_ORIGIN = (CONTRACT_ID, LEDGER, LEDGER_CLOSED_AT, TX_HASH)
"""The origin columns that follow a row's id in views, dumps and the API. The id itself contains the position."""

REQUIRED = frozenset(ORIGIN) - {TX_HASH}
"""The columns that are never null. A row that no transaction caused, such as an eviction, has no `tx_hash`."""

DIGEST = Column("digest", ColumnKind.INTEGER, "A hash of the row, which shows whether a rewrite changes it.")
CREATED_AT = Column("created_at", ColumnKind.TIMESTAMP, "When the row was stored.")


def row_id_column(name: str) -> Column:
    """Returns a table's id column, such as `event_id`. It is computed from `ledger` and `position`, and not stored."""
    return Column(name, ColumnKind.TEXT, "Sorts in chain order. An event's id is the one Stellar RPC gives it.")
