"""Defines `TableSpec`, which describes a table, and the table specs of the raw tables.

A table spec is plain data that is saved in the database, so that readers need no plugin's code. A *raw table* is filled
straight from the ledgers, and plugins build their tables from it. To add one, list its own columns in a `TableSpec` and
add that to `RAW_TABLES`; the shared columns come from `store.schema.columns`.
"""

import hashlib
import json
from dataclasses import dataclass, field

from lumen_etl.store.schema.columns import CREATED_AT, DIGEST, ORIGIN, POSITION, SHOWN_ORIGIN, Column, row_id_column
from lumen_etl.store.schema.kinds import ColumnKind


@dataclass(frozen=True)
class LookupColumn:
    """A boolean column that is computed when it is read, so that rows which arrive later need no rebuild.

    It is true if the latest table `within` has a row whose column `key` equals this row's column `by`.
    """

    name: str
    description: str
    within: str
    key: str
    by: str


@dataclass(frozen=True)
class TableSpec:
    """The description of an append table or a latest table. Its fields are stored, so their names are fixed."""

    name: str
    description: str
    columns: tuple[Column, ...]
    version: int = 1
    upstream_versions: tuple[int, ...] = ()
    """The versions of the plugins' tables that this one is built from."""
    id_column: str = "event_id"
    """The name of the column with the id of the event or storage change that a row came from."""
    key: tuple[str, ...] = ()
    """The columns that tell apart one event's rows in an append table, or all the rows in a latest table."""
    indexes: tuple[tuple[str, ...], ...] = ()
    latest_of: str | None = None
    """In a latest table, the name of the append table whose newest rows it has. None in an append table."""
    public: bool = True
    """Whether the table has a view and is served by the API."""
    needs_state: bool = False
    """Whether the table needs more than `getEvents` gives, and so is built only where whole ledgers were read."""
    lookups: tuple[LookupColumn, ...] = ()
    extensions: tuple[tuple[str, int], ...] = ()
    """The name and version of each extension of this table, or of a table that it is built from."""
    settings: tuple[tuple[str, str], ...] = ()
    """The name and value of each setting that its rows depend on, unless it is at its default."""
    unreleased: tuple[tuple[str, str], ...] = ()
    """The entries of `fingerprints` whose code can change without a new version."""
    fingerprints: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """The name of each function that its rows depend on, with a digest of its code."""
    last_change: str = field(default="", compare=False)
    """Why rows of the version before this one are stale."""
    is_dropped: bool = False
    """Whether `lumen-etl plugins drop` has begun to remove the table."""

    @property
    def code_version(self) -> str:
        """The version under which coverage records the table's rows.

        It changes with everything that the rows depend on besides the ledgers, in this table and in those it is built
        from.
        """
        extensions = f"+{_digest(self.extensions)}" if self.extensions else ""
        variant = f"-{_digest([self.settings, self.unreleased])}" if self.settings or self.unreleased else ""
        return ".".join(map(str, self.versions)) + extensions + variant

    @property
    def versions(self) -> tuple[int, ...]:
        return self.version, *self.upstream_versions

    @property
    def raw_table(self) -> str:
        """The name of the raw table that must hold a ledger before this table can."""
        return CHANGES.name if self.needs_state else EVENTS.name

    @property
    def shape(self) -> set[tuple[str, ColumnKind]]:
        """The name and kind of each of `columns`, without their order or descriptions."""
        return {(column.name, column.kind) for column in self.columns}

    @property
    def layout(self) -> str:
        """A short digest of the columns, key and indexes, which is all that the table's DDL depends on."""
        columns = sorted((name, kind.value) for name, kind in self.shape)
        return _digest([columns, self.key, self.indexes, self.id_column])

    @property
    def stored_columns(self) -> tuple[Column, ...]:
        """The columns that a writer fills: the shared ones that give a row's origin, then the table's."""
        return (*ORIGIN, *self.columns)

    @property
    def declared_columns(self) -> tuple[Column, ...]:
        """The columns that are particular to this table: `columns`, then the lookup columns."""
        return (
            *self.columns,
            *(Column(lookup.name, ColumnKind.BOOLEAN, lookup.description) for lookup in self.lookups),
        )

    @property
    def view_columns(self) -> tuple[Column, ...]:
        """The columns of the table's view. In a view that was created before some of them, those come last."""
        return row_id_column(self.id_column), *SHOWN_ORIGIN, *self.declared_columns, POSITION, CREATED_AT

    @property
    def located_columns(self) -> tuple[str, ...]:
        """The names of the text columns that lead an index.

        An append table keeps locators for them, which find a value's ledgers without visiting every segment.
        """
        leading = {index[0] for index in self.indexes}
        return tuple(c.name for c in self.columns if c.name in leading and c.traits.is_locatable)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]


RAW_EVENT_COLUMNS = (
    Column("event_type", ColumnKind.TEXT, "`contract`, or `system` for the host's own events."),
    Column(
        "in_successful_call",
        ColumnKind.BOOLEAN,
        "Whether the transaction succeeded. Failed ones still pay fees. "
        "Null for a fee read with `getEvents`, which does not tell.",
    ),
    Column("event_name", ColumnKind.TEXT, "The first topic, if it is a Symbol or String."),
    Column("topics", ColumnKind.BYTES_LIST, "Each topic's XDR."),
    Column("value", ColumnKind.BYTES, "The value's XDR."),
)
RAW_CHANGE_COLUMNS = (
    Column("change_type", ColumnKind.TEXT, "`created`, `updated`, `removed`, `restored` or `evicted`."),
    Column("durability", ColumnKind.TEXT, "`persistent` or `temporary`."),
    Column("key", ColumnKind.BYTES, "The key's XDR."),
    Column("value", ColumnKind.BYTES, "The new value's XDR; null once removed or evicted."),
)
_DECODED_VALUE = Column("decoded_value", ColumnKind.DECODED, "The value as JSON.")

EVENTS = TableSpec(
    "events",
    "One row for each contract or system event, with the id and contents that Stellar RPC gives it.",
    (*RAW_EVENT_COLUMNS, Column("decoded_topics", ColumnKind.DECODED, "The topics as a JSON array."), _DECODED_VALUE),
)
CHANGES = TableSpec(
    "storage_changes",
    "One row for each write, removal, eviction or restoration of a contract's storage entry.",
    (*RAW_CHANGE_COLUMNS, Column("decoded_key", ColumnKind.DECODED, "The key as JSON."), _DECODED_VALUE),
    id_column="change_id",
    needs_state=True,
)


def _context_table(name: str, columns: tuple[Column, ...]) -> TableSpec:
    """Returns the table spec of a hidden table of what other contracts did in an indexed one's operations.

    With it, plugins that read a whole operation can be rebuilt although a contract filter left those contracts out.
    """
    return TableSpec(
        name,
        "What unindexed contracts did in the operations of an indexed one, kept under the indexed contract's id.",
        (Column("actual_contract_id", ColumnKind.ADDRESS), *columns),
        key=("contract_id",),
        public=False,
        needs_state=True,
    )


EVENT_CONTEXT = _context_table("event_context", RAW_EVENT_COLUMNS)
CHANGE_CONTEXT = _context_table("change_context", RAW_CHANGE_COLUMNS)
RAW_TABLES = (EVENTS, CHANGES, EVENT_CONTEXT, CHANGE_CONTEXT)

SHARED_COLUMN_NAMES = frozenset(
    [*(column.name for column in (*ORIGIN, DIGEST, CREATED_AT)), *(spec.id_column for spec in RAW_TABLES)]
)
"""The names of the columns that are added to tables, which a plugin therefore cannot declare."""

_FEED_FIELDS = {"cursor", "row_id", "labels", "event_type", "table"}


def feed_name(spec: TableSpec, column: str) -> str:
    """Returns a column's name in the feed and in dumps.

    A plugin's column gets a trailing `_` if the feed has a field of that name already.
    """
    return f"{column}_" if column in _FEED_FIELDS and spec.name != EVENTS.name else column
