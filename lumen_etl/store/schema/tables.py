"""Defines `TableSpec`, which describes a table, and the table specs of the raw tables.

A table spec is plain data that is saved in the database, so that readers need no plugin's code. A *raw table* is filled
straight from the ledgers, and plugins build their tables from it. To add one, list its own columns in a `TableSpec` and
add that to `RAW_TABLES`; the shared columns come from `store.schema.columns`. The *detail tables* are the raw tables of
a ledger's transactions, calls, trades, account balances and lifetimes. They are always written together.
"""

import hashlib
import json
from dataclasses import dataclass, field
from enum import StrEnum

from lumen_etl.store.schema.columns import CREATED_AT, DIGEST, ORIGIN, POSITION, SHOWN_ORIGIN, Column, row_id_column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.rollup_specs import BUCKET, Measure, RollupSpec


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


PLACEHOLDER_MARK = "@"  # No address starts with it.


@dataclass(frozen=True)
class Fill:
    """Says that address `columns` may store placeholders, which are filled in when they are read.

    A placeholder names one of the `sources`, which are columns of the contract's row in the latest table `within`.
    """

    columns: tuple[str, ...]
    within: str
    sources: tuple[str, ...]

    @property
    def placeholders(self) -> list[str]:
        return [PLACEHOLDER_MARK + source for source in self.sources]


class Seeding(StrEnum):
    """What a snapshot of the chain's state gives a latest table."""

    NONE = ""
    PARTIAL = "partial"
    """Some of its keys. The others come from events, so a key that the snapshot lacks stays."""
    WHOLE = "whole"
    """All of its keys. One that has only older changes and that the snapshot lacks is gone."""


@dataclass(frozen=True)
class TableSpec:
    """Describes an append table, a latest table or a rollup. Its fields are stored, so their names are fixed."""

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
    """In a latest table, the name of the append table whose newest rows it has. None in an append table.

    A rollup is read as a latest table is, and here names the table whose rows it counts.
    """
    rollup: RollupSpec | None = None
    """In a rollup, how it counts the rows of `latest_of`. None in any other table."""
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
    details: tuple[str, ...] = ()
    """The detail tables without which this table cannot be built. A detail table names itself."""
    optional_details: tuple[str, ...] = ()
    """The detail tables that add to this table's rows in the ledgers that they hold. It is built in the others too."""
    locators: tuple[tuple[str, ...], ...] = ()
    """The columns that have locators and no index. Those in one group share their locators, named after the first."""
    fills: tuple[Fill, ...] = ()
    total_of: str = ""
    """The column of a latest table whose total is kept for each contract, or empty for none."""
    seeding: Seeding = Seeding.NONE
    seeders: tuple[tuple[str, int], ...] = ()
    """The name and version of each function that gives this latest table rows only from a snapshot."""
    view: str = field(default="", compare=False)
    """The view's name, if a user's object had the table's own name first. Otherwise empty."""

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
        if self.details:
            return self.name if self.name in self.details else self.details[0]
        return CHANGES.name if self.needs_state else EVENTS.name

    @property
    def wanted_as(self) -> str:
        """The name under which `lumen.wanted` records the ledgers that are wanted of this table."""
        return WANTED_DETAILS if self.details else self.raw_table

    @property
    def chosen_as(self) -> str:
        """The name under which `lumen.wanted` records the ledgers that are wanted of this table alone."""
        return CHOSEN_PREFIX + (self.latest_of or self.name)

    @property
    def skipped_with(self) -> list[str]:
        """The raw tables whose skipped ledgers are skipped in this table too."""
        return [self.raw_table, CHANGES.name] if self.details else [self.raw_table]

    @property
    def spans_contracts(self) -> bool:
        """Whether a contract filter keeps rows whose `contract_id` is outside it, as it keeps a contract's trades.

        Several filters can then keep the same row, so a write replaces all of such a table's rows in its ledgers.
        """
        return self.id_column in _IDS_SPANNING_CONTRACTS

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
    def filled_columns(self) -> dict[str, Fill]:
        """The columns that may store placeholders, each with what fills it."""
        stored = {column.name for column in self.columns}
        return {name: fill for fill in self.fills for name in fill.columns if name in stored}

    @property
    def looked_up_tables(self) -> list[str]:
        """The names of the latest tables that reading this table's rows needs."""
        return [*(lookup.within for lookup in self.lookups), *(fill.within for fill in self.fills)]

    @property
    def view_columns(self) -> tuple[Column, ...]:
        """The columns of the table's view. In a view that was created before some of them, those come last."""
        return row_id_column(self.id_column), *SHOWN_ORIGIN, *self.declared_columns, POSITION, CREATED_AT

    @property
    def located_columns(self) -> dict[str, str]:
        """The columns that have locators, each with the column after which its locators are named.

        They are the text columns that lead an index, and those in `locators`. An append table's locators find a value's
        ledgers without visiting every segment.
        """
        leading = {index[0] for index in self.indexes}
        indexed = {c.name: c.name for c in self.columns if c.name in leading and c.traits.is_locatable}
        return indexed | {name: group[0] for group in self.locators for name in group}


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


def _detail_table(
    name: str,
    id_column: str,
    description: str,
    *columns: Column,
    locators: tuple[tuple[str, ...], ...] = (),
    public: bool = True,
) -> TableSpec:
    """Returns the table spec of a detail table.

    It has no index on its own columns. A ledger has only hundreds of its rows, so locators are enough to find them.
    """
    return TableSpec(
        name,
        description,
        columns,
        id_column=id_column,
        public=public,
        needs_state=True,
        details=(name,),
        locators=locators,
    )


TRANSACTIONS = _detail_table(
    "transactions",
    "transaction_id",
    "One row for each transaction, failed or not. Its `contract_id` is the contract that it invoked, or empty.",
    Column("fee_charged", ColumnKind.AMOUNT, "In stroops, after any refund."),
    Column("source_account", ColumnKind.ADDRESS, "The transaction's source; the inner one's for a fee bump."),
    Column("fee_account", ColumnKind.ADDRESS, "Who paid the fee."),
    Column("successful", ColumnKind.BOOLEAN, "Whether its operations took effect."),
    Column("result_code", ColumnKind.TEXT, "Such as `tx_success`, `tx_failed` or `tx_fee_bump_inner_failed`."),
    Column("memo_type", ColumnKind.TEXT, "`none`, `text`, `id`, `hash` or `return`."),
    Column("memo", ColumnKind.TEXT, "The text, the id in decimal, or the hash in hex."),
    Column("operation_types", ColumnKind.DECODED, "Each operation's type, such as `payment`, as a JSON array."),
    locators=(("tx_hash",), ("source_account", "fee_account")),
)
CALLS = _detail_table(
    "calls",
    "call_id",
    "One row for each contract invocation, failed or not, in the order made. Its `contract_id` is the callee.",
    Column("depth", ColumnKind.INTEGER, "0 for the transaction's own call. Deeper ones come from diagnostics."),
    Column("function", ColumnKind.TEXT, "The function's name."),
    Column("caller", ColumnKind.ADDRESS, "The operation's source at depth 0, and otherwise the calling contract."),
    Column("signers", ColumnKind.DECODED, "The addresses that authorized it, as a JSON array. Only at depth 0."),
    Column("successful", ColumnKind.BOOLEAN, "Whether it returned, and was not rolled back."),
    Column("result_code", ColumnKind.TEXT, "Such as `success` or `trapped`. Only at depth 0."),
    Column("args", ColumnKind.DECODED, "The arguments as a JSON array."),
    Column("result", ColumnKind.DECODED, "The return value as JSON."),
    Column("error", ColumnKind.DECODED, "Why it failed, as JSON. From diagnostics."),
    Column("error_message", ColumnKind.TEXT, "The host's message for the error."),
    Column("raised_by", ColumnKind.ADDRESS, "The contract whose error it is."),
    Column("args_xdr", ColumnKind.BYTES, "The arguments' XDR, as one Vec."),
    Column("result_xdr", ColumnKind.BYTES, "The return value's XDR."),
    locators=(("tx_hash",), ("function",), ("caller",)),
)
TRADES = _detail_table(
    "trades",
    "trade_id",
    "One row for each fill on the order book or in a classic pool, from the taker's side. Its `contract_id` is empty.",
    Column("offer_id", ColumnKind.INTEGER, "The maker's offer. Null for a pool."),
    Column("venue", ColumnKind.TEXT, "`order_book` or `pool`."),
    Column("taker", ColumnKind.ADDRESS, "The operation's source."),
    Column("maker", ColumnKind.ADDRESS, "The offer's owner, or the pool."),
    Column("sell_token", ColumnKind.ADDRESS, "The contract of the asset that the taker gave."),
    Column("buy_token", ColumnKind.ADDRESS, "The contract of the asset that the taker got."),
    Column("sell_amount", ColumnKind.AMOUNT, "In the asset's smallest unit."),
    Column("buy_amount", ColumnKind.AMOUNT, "Likewise."),
    locators=(("tx_hash",), ("taker", "maker"), ("sell_token", "buy_token")),
)
LEDGERS = _detail_table(
    "ledgers",
    "ledger_id",
    "One row for each ledger that was read in whole. Its `contract_id` is empty.",
    Column("closed_at", ColumnKind.TIMESTAMP, "When it closed."),
    Column("protocol", ColumnKind.INTEGER, "The protocol's version."),
    Column("transaction_count", ColumnKind.INTEGER, "Its number of transactions, whatever the contract filter."),
    Column("has_diagnostics", ColumnKind.BOOLEAN, "False if its source was seen to lack inner calls and errors."),
    Column("hash", ColumnKind.TEXT, "In hex."),
)
# Its positions never collide with those of storage changes, so the two share an id column.
ACCOUNT_CHANGES = _detail_table(
    "account_changes",
    CHANGES.id_column,
    "One row for each XLM or trustline balance of a G account that a ledger changed, under the asset's contract.",
    Column("holder", ColumnKind.ADDRESS, "The account."),
    Column("asset", ColumnKind.TEXT, "`native` or `CODE:ISSUER`."),
    Column("amount", ColumnKind.AMOUNT, "The balance after the ledger. Null if the account or trustline is gone."),
    Column("previous_amount", ColumnKind.AMOUNT, "The balance before it. Null if the account or trustline is new."),
    public=False,
)
LIFETIME_CHANGES = _detail_table(
    "lifetime_changes",
    "lifetime_change_id",
    "One row for each storage entry or WASM whose lifetime a ledger changed. For WASM, `contract_id` is empty.",
    Column("live_until_ledger", ColumnKind.INTEGER, "The last ledger in which it is live. Null once it is gone."),
    Column("change_type", ColumnKind.TEXT, "`created`, `updated`, `removed`, `restored` or `evicted`."),
    Column("ledger_key_hash", ColumnKind.TEXT, "The SHA-256 of its LedgerKey, in hex."),
    Column("durability", ColumnKind.TEXT, "`persistent` or `temporary`."),
    Column("key", ColumnKind.BYTES, "The storage key's XDR. Null for WASM."),
    Column("wasm_hash", ColumnKind.TEXT, "In hex. Null for a storage entry."),
    public=False,
)
DETAIL_TABLES = (TRANSACTIONS, CALLS, TRADES, LEDGERS, ACCOUNT_CHANGES, LIFETIME_CHANGES)
ENTRY_DETAILS = frozenset([ACCOUNT_CHANGES.name, LIFETIME_CHANGES.name])
"""The detail tables that are made of ledger entries, as `storage_changes` is, and that a snapshot therefore has."""
_IDS_SPANNING_CONTRACTS = {spec.id_column for spec in (TRANSACTIONS, TRADES, LEDGERS, LIFETIME_CHANGES)}
WANTED_DETAILS = "detail tables"
"""The one name under which `lumen.wanted` records all the detail tables. No table can have it."""
CHOSEN_PREFIX = "only "
"""In `lumen.wanted`, this comes before the name of a table that is wanted without its inputs."""

RAW_TABLES = (EVENTS, CHANGES, EVENT_CONTEXT, CHANGE_CONTEXT, *DETAIL_TABLES)

MAX_COUNTED_NAME_CHARS = 64
"""EVENT_COUNTS cuts an event's name to this length, since a name can be too long for an index."""
EVENT_COUNTS = TableSpec(
    "_event_counts",  # No plugin's table can have this name.
    "The number of each contract's events by name and hour, from which the API's `stats` are read.",
    (Column("event_name", ColumnKind.TEXT, "Empty if it has none."), BUCKET, Column("events", ColumnKind.INTEGER)),
    key=("contract_id", BUCKET.name, "event_name"),
    latest_of=EVENTS.name,
    rollup=RollupSpec(by=("contract_id", "event_name"), every="hour", measures=(Measure("events", "count"),)),
    public=False,
)

SHARED_COLUMN_NAMES = frozenset(
    [*(column.name for column in (*ORIGIN, DIGEST, CREATED_AT)), EVENTS.id_column, CHANGES.id_column]
)
"""The names that no plugin can give a column. Another id column's name is taken only in the tables that have it."""


def counts_raw_table(spec: TableSpec) -> bool:
    """Returns whether a table is a rollup of a raw table, and not of a plugin's table, which may have the same name."""
    return bool(spec.rollup) and spec.latest_of in (EVENTS.name, CHANGES.name, *spec.details)


_FEED_FIELDS = {"cursor", "row_id", "labels", "event_type", "table"}


def feed_name(spec: TableSpec, column: str) -> str:
    """Returns a column's name in the feed and in dumps.

    A plugin's column gets a trailing `_` if the feed has a field of that name already.
    """
    return f"{column}_" if column in _FEED_FIELDS and spec.name != EVENTS.name else column
