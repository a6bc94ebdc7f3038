"""What the store knows of a table. Plain data: it is saved in the database, so readers need no plugin code."""

import hashlib
import json
from dataclasses import dataclass, field

from lumen_etl.store.schema.columns import CREATED_AT, DIGEST, ORIGIN, POSITION, SHOWN_ORIGIN, Column, row_id_column
from lumen_etl.store.schema.kinds import ColumnKind as ColumnKind


@dataclass(frozen=True)
class Exists:
    """A boolean column worked out when it is read: whether the latest table `within` has a row whose key is this
    row's column `by`. So what is learned later needs no rebuild."""

    name: str
    description: str
    within: str
    key: str
    by: str


@dataclass(frozen=True)
class TableSpec:
    name: str
    description: str
    columns: tuple[Column, ...]
    version: int = 1
    upstream_versions: tuple[int, ...] = ()
    id_column: str = "event_id"
    key: tuple[str, ...] = ()
    """In an append table, what tells apart the rows of one event. In a latest table, what has one row."""
    indexes: tuple[tuple[str, ...], ...] = ()
    latest_of: str | None = None
    public: bool = True
    needs_state: bool = False
    """It is built from more than `getEvents` gives, so only where whole ledgers were read."""
    lookups: tuple[Exists, ...] = ()
    extensions: tuple[tuple[str, int], ...] = ()
    """The name and version of each extension of it, or of a table that it is built from."""
    settings: tuple[tuple[str, str], ...] = ()
    """The name and value of each setting that its rows depend on, unless it is at its default."""
    unreleased: tuple[tuple[str, str], ...] = ()
    """Those of `fingerprints` whose code can change without a new version."""
    fingerprints: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """The name of each function that its rows depend on, with a digest of its code."""
    last_change: str = field(default="", compare=False)
    """Why rows of the version before this one are stale."""
    is_dropped: bool = False
    """`plugins drop` has begun to remove it."""

    @property
    def code_version(self) -> str:
        """Changes with all that the rows depend on besides the ledgers, in this table and those it is built from."""
        extended = f"+{_digest(self.extensions)}" if self.extensions else ""
        adjusted = f"-{_digest([self.settings, self.unreleased])}" if self.settings or self.unreleased else ""
        return ".".join(map(str, self.versions)) + extended + adjusted

    @property
    def versions(self) -> tuple[int, ...]:
        return self.version, *self.upstream_versions

    @property
    def raw_table(self) -> str:
        """The table whose coverage bounds this one's."""
        return CHANGES.name if self.needs_state else EVENTS.name

    @property
    def shape(self) -> set[tuple[str, ColumnKind]]:
        return {(column.name, column.kind) for column in self.columns}

    @property
    def layout(self) -> str:
        """A short digest of all that DDL depends on."""
        columns = sorted((name, kind.value) for name, kind in self.shape)
        return _digest([columns, self.key, self.indexes, self.id_column])

    @property
    def stored_columns(self) -> tuple[Column, ...]:
        return (*ORIGIN, *self.columns)

    @property
    def own_columns(self) -> tuple[Column, ...]:
        """Stored or looked up."""
        return (
            *self.columns,
            *(Column(lookup.name, ColumnKind.BOOLEAN, lookup.description) for lookup in self.lookups),
        )

    @property
    def view_columns(self) -> tuple[Column, ...]:
        """The columns of the table's view. In a view that was created before some of them, those come last."""
        return row_id_column(self.id_column), *SHOWN_ORIGIN, *self.own_columns, POSITION, CREATED_AT

    @property
    def located_columns(self) -> tuple[str, ...]:
        """Text that leads an index, which a locator can find without visiting every segment."""
        leaders = {index[0] for index in self.indexes}
        return tuple(c.name for c in self.columns if c.name in leaders and c.traits.is_locatable)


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


def _context(name: str, columns: tuple[Column, ...]) -> TableSpec:
    return TableSpec(
        name,
        "What unindexed contracts did in the operations of an indexed one, kept under the indexed contract's id.",
        (Column("actual_contract_id", ColumnKind.ADDRESS), *columns),
        key=("contract_id",),
        public=False,
        needs_state=True,
    )


EVENT_CONTEXT = _context("event_context", RAW_EVENT_COLUMNS)
CHANGE_CONTEXT = _context("change_context", RAW_CHANGE_COLUMNS)
RAW_TABLES = (EVENTS, CHANGES, EVENT_CONTEXT, CHANGE_CONTEXT)

SHARED_COLUMN_NAMES = frozenset(
    [*(column.name for column in (*ORIGIN, DIGEST, CREATED_AT)), *(spec.id_column for spec in RAW_TABLES)]
)
"""The names of the columns that are added to tables, which a plugin therefore cannot declare."""

_FEED_FIELDS = {"cursor", "row_id", "labels", "event_type", "table"}


def feed_name(spec: TableSpec, column: str) -> str:
    """In the feed and in dumps, a plugin's column makes way for the feed's own field of that name."""
    return f"{column}_" if column in _FEED_FIELDS and spec.name != EVENTS.name else column
