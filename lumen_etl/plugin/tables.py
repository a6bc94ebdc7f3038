"""Defines the functions with which a plugin declares its tables, and the declarations that they return.

An *append table* has rows for events or storage changes, made by a plugin's function. An *extension* is another
function that adds rows to such a table. A *latest table* has the newest row of an append table for each key.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle, Pattern
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import PLACEHOLDER_MARK, Fill, LookupColumn

Transform = Callable[..., pl.DataFrame | pl.LazyFrame | None]
Names = str | Sequence[str]
Patterns = Mapping[str, str] | Sequence[Mapping[str, str]]


def as_names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Rule:
    """A function that makes rows, with the filters on its input. Append tables and extensions are both rules."""

    name: str
    version: int
    event_names: tuple[str, ...]
    """The function is given only events with these names. Empty means all events."""
    contracts: tuple[str, ...]
    """The function is given only the rows of these contracts. Empty means all contracts."""
    transform: Transform
    fingerprint: str | None
    """The digest of the code that, by its author's word, gives the rows of `version`. None if not given."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the function's parameters, each of which names an input such as `events`."""
        return tuple(self._parameters)

    @property
    def optional_inputs(self) -> tuple[str, ...]:
        """The names of the parameters whose default is None. The function can do without those inputs."""
        return tuple(name for name, parameter in self._parameters.items() if parameter.default is None)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.transform).parameters


@dataclass(frozen=True)
class AppendTable(Rule):
    """An append table as a plugin declared it. `table` makes one, and explains its fields."""

    description: str
    columns: tuple[Column, ...]
    lookups: tuple[LookupColumn, ...]
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]
    needs_state: bool
    newest_per: tuple[str, ...]
    fills: tuple[Fill, ...] = ()


@dataclass(frozen=True)
class Extension(Rule):
    """A function that adds rows to an append table that is declared elsewhere. `extends` makes one."""

    of: str
    """The name of the append table that gets the rows."""


@dataclass(frozen=True)
class SeedRule(Extension):
    """A function that gives the latest table `of` rows from a snapshot's entries. `seeds` makes one."""


@dataclass(frozen=True)
class LatestTable:
    """A latest table as a plugin declared it. `latest` makes one, and explains its fields."""

    name: str
    description: str
    of: AppendTable
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]
    lifetime: KeyLifecycle | None = None
    """Which rows create and delete a key. None if retention is to keep every key."""
    snapshot: bool | None = None
    total_of: str = ""


def table(
    *,
    columns: Sequence[Column | LookupColumn | Fill],
    version: int = 1,
    fingerprint: str | None = None,
    name: str | None = None,
    events: Names = (),
    contracts: Names = (),
    key: Names = (),
    indexes: Sequence[Names] | str = (),
    needs_state: bool = True,
    newest_per: Names = (),
) -> Callable[[Transform], AppendTable]:
    """Declares an append table whose rows the decorated function makes. Its name and docstring are the table's.

    The function's parameters name its inputs, and it returns a frame with the `columns` and the id of its first
    input, such as `event_id`. A function without parameters leaves the rows to extensions. `events` and `contracts`
    narrow the input by event name and contract. `key` names the columns that tell apart several rows of one event.

    An input such as `transactions` or `calls` is optional if its default is None. The table is then built also where
    the database does not hold that input, and built again there once it does.

    An installed package must raise `version` whenever the same ledgers would give other rows. For code that is not in
    such a package, any edit makes the table stale, unless `fingerprint` is the one that `lumen-etl plugins list` shows
    for the edited code.

    With `needs_state=False`, a table that takes an `operation_` input is also built where only events were read.
    With `newest_per`, the table is hidden and keeps only what a latest table with that key needs.
    """

    def declare(transform: Transform) -> AppendTable:
        return AppendTable(
            name=name or transform.__name__,
            description=inspect.getdoc(transform) or "",
            version=version,
            columns=tuple(column for column in columns if not isinstance(column, LookupColumn | Fill)),
            fills=tuple(column for column in columns if isinstance(column, Fill)),
            lookups=tuple(column for column in columns if isinstance(column, LookupColumn)),
            key=as_names(key),
            indexes=as_indexes(indexes),
            event_names=as_names(events),
            contracts=as_names(contracts),
            transform=transform,
            fingerprint=fingerprint,
            needs_state=needs_state,
            newest_per=as_names(newest_per),
        )

    return declare


def extends(
    of: str,
    *,
    version: int = 1,
    fingerprint: str | None = None,
    name: str | None = None,
    events: Names = (),
    contracts: Names = (),
) -> Callable[[Transform], Extension]:
    """Declares more rows for the append table named `of`, such as another protocol's swaps.

    The function is written as for `table`, and takes `events`. A column that it leaves out is null.
    """
    return lambda transform: Extension(
        name or transform.__name__, version, as_names(events), as_names(contracts), transform, fingerprint, of
    )


def seeds(
    of: str, *, version: int = 1, name: str | None = None, contracts: Names = ()
) -> Callable[[Transform], Extension]:
    """Declares rows that a snapshot gives the latest table named `of`, whose other rows come from events.

    The function takes `changes`, and runs only on a snapshot's entries. Those of `contracts` are read under any
    contract filter. A column that it leaves out is null. Return the result from the hook `extend_tables`.
    """
    return lambda transform: SeedRule(name or transform.__name__, version, (), as_names(contracts), transform, None, of)


def latest(
    name: str,
    *,
    of: AppendTable,
    key: Names,
    indexes: Sequence[Names] | str = (),
    description: str = "",
    created_when: Patterns = (),
    deleted_when: Patterns = (),
    snapshot: bool | None = None,
    total_of: str = "",
) -> LatestTable:
    """Declares a table with the newest row of `of` for each `key`. Rows with a null in the key are left out.

    `created_when` and `deleted_when` identify the rows that create and delete a key, by the values of Text columns.
    Each is a dict, or a list of dicts of which any may match. With them, retention drops deleted keys; without, it
    keeps every key.

    A snapshot seeds the table if `of` is built from entries alone, and gives the same row for a new entry as for an
    updated one. `snapshot=True` says that its rows are right without that check, and even without events.
    `snapshot=False` is for a table that remembers what an entry used to hold.

    `total_of` names an Amount column whose sum is kept ready for each contract, for `reader.contract_total`.
    """
    if total_of and (total_of, ColumnKind.AMOUNT) not in {(column.name, column.kind) for column in of.columns}:
        raise ValueError(f"{name}: total_of must name an Amount column of {of.name}")
    lifetime = None
    if created_when or deleted_when:
        if not (created_when and deleted_when and "contract_id" in as_names(key)):
            raise ValueError(f"{name}: created_when and deleted_when go together, and need contract_id in the key")
        lifetime = KeyLifecycle(_patterns(of, created_when), _patterns(of, deleted_when))
    described = description or f"The newest row of {of.name} for each {', '.join(as_names(key))}."
    return LatestTable(name, described, of, as_names(key), as_indexes(indexes), lifetime, snapshot, total_of)


def _patterns(of: AppendTable, patterns: Patterns) -> tuple[Pattern, ...]:
    """Returns one dict or several as a tuple of patterns. Raises ValueError unless they give texts for Text columns."""
    alternatives = [patterns] if isinstance(patterns, Mapping) else patterns
    text_columns = {column.name for column in of.columns if column.kind == ColumnKind.TEXT}
    for pattern in alternatives:
        if not pattern or not all(name in text_columns and isinstance(text, str) for name, text in pattern.items()):
            raise ValueError(f"{pattern!r} must give a string for one or more Text columns of {of.name}")
    return tuple(tuple(pattern.items()) for pattern in alternatives)


def listed_in(within: LatestTable, name: str, description: str = "", *, by: str = "contract_id") -> LookupColumn:
    """Declares a boolean column that is true if the latest table `within` has this row's column `by` as a key.

    The key of `within` must be one column. The value is computed when the row is read.
    """
    return LookupColumn(name, description, within.name, within.key[0], by)


def filled_from(within: LatestTable, *columns: str) -> Fill:
    """Declares, among a table's `columns`, that these Address columns can hold a `placeholder`.

    The key of `within` must be `contract_id`.
    """
    sources = tuple(column.name for column in within.of.columns if column.kind == ColumnKind.ADDRESS)
    return Fill(columns, within.name, sources)


def placeholder(column: str) -> pl.Expr:
    """Returns a stand-in for an address that the ledger does not tell, for a column that `filled_from` names.

    Readers get that `column` of the contract's row in the latest table instead, or null while there is no such row.
    """
    return pl.lit(PLACEHOLDER_MARK + column)


def as_indexes(indexes: Sequence[Names] | str) -> tuple[tuple[str, ...], ...]:
    """Returns the columns of each index, where a bare name stands for an index on that one column."""
    return tuple(map(as_names, [indexes] if isinstance(indexes, str) else indexes))
