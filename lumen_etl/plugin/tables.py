"""Table declarations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle, Pattern
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import Exists

Transform = Callable[..., pl.DataFrame | pl.LazyFrame | None]
Names = str | Sequence[str]
Patterns = Mapping[str, str] | Sequence[Mapping[str, str]]


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Rule:
    """A function that makes rows, and what it is given."""

    name: str
    version: int
    event_names: tuple[str, ...]
    contracts: tuple[str, ...]
    transform: Transform
    fingerprint: str | None
    """That of the code which its author says gives the rows of `version`."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.transform).parameters)


@dataclass(frozen=True)
class AppendTable(Rule):
    description: str
    columns: tuple[Column, ...]
    lookups: tuple[Exists, ...]
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]
    needs_state: bool
    newest_per: tuple[str, ...]


@dataclass(frozen=True)
class Extension(Rule):
    of: str


@dataclass(frozen=True)
class LatestTable:
    name: str
    description: str
    of: AppendTable
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]
    lifetime: KeyLifecycle | None = None


def table(
    *,
    columns: Sequence[Column | Exists],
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
    """Declares an append table, made by the function below it, which also gives its name and description.

    The function's parameters name its inputs, and it returns `event_id` (or `change_id`) and the `columns`. One
    without parameters leaves the rows to extensions. `events` and `contracts` narrow the input by event name and
    contract. `key` tells apart several rows of one event.

    An installed package raises `version` whenever the same ledgers would give other rows. Elsewhere any edit makes
    the table stale, unless `fingerprint` is the one that `lumen-etl plugins list` shows for the edited code.

    With `needs_state=False`, a table that takes an `operation_` input is also built where only events were read.
    With `newest_per`, the table is hidden and keeps only what a latest table with that key needs.
    """

    def declare(transform: Transform) -> AppendTable:
        return AppendTable(
            name=name or transform.__name__,
            description=inspect.getdoc(transform) or "",
            version=version,
            columns=tuple(column for column in columns if not isinstance(column, Exists)),
            lookups=tuple(column for column in columns if isinstance(column, Exists)),
            key=_names(key),
            indexes=_indexes(indexes),
            event_names=_names(events),
            contracts=_names(contracts),
            transform=transform,
            fingerprint=fingerprint,
            needs_state=needs_state,
            newest_per=_names(newest_per),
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
        name or transform.__name__, version, _names(events), _names(contracts), transform, fingerprint, of
    )


def latest(
    name: str,
    *,
    of: AppendTable,
    key: Names,
    indexes: Sequence[Names] | str = (),
    description: str = "",
    created_when: Patterns = (),
    deleted_when: Patterns = (),
) -> LatestTable:
    """Declares a table with the newest row of `of` for each `key`. Rows with a null in the key are left out.

    `created_when` and `deleted_when` tell the rows that create and delete a key, by the values of Text columns: a dict,
    or a list of dicts of which any may match. Retention then drops deleted keys, where it would keep every key.
    """
    lifetime = None
    if created_when or deleted_when:
        if not (created_when and deleted_when and "contract_id" in _names(key)):
            raise ValueError(f"{name}: created_when and deleted_when go together, and need contract_id in the key")
        lifetime = KeyLifecycle(_patterns(of, created_when), _patterns(of, deleted_when))
    described = description or f"The newest row of {of.name} for each {', '.join(_names(key))}."
    return LatestTable(name, described, of, _names(key), _indexes(indexes), lifetime)


def _patterns(of: AppendTable, patterns: Patterns) -> tuple[Pattern, ...]:
    listed = [patterns] if isinstance(patterns, Mapping) else patterns
    texts = {column.name for column in of.columns if column.kind == ColumnKind.TEXT}
    for pattern in listed:
        if not pattern or not all(name in texts and isinstance(text, str) for name, text in pattern.items()):
            raise ValueError(f"{pattern!r} must give a string for one or more Text columns of {of.name}")
    return tuple(tuple(pattern.items()) for pattern in listed)


def listed_in(within: LatestTable, name: str, description: str = "", *, by: str = "contract_id") -> Exists:
    """A boolean column, worked out when read: whether `within`, keyed by one column, has this row's `by`."""
    return Exists(name, description, within.name, within.key[0], by)


def _indexes(indexes: Sequence[Names] | str) -> tuple[tuple[str, ...], ...]:
    return tuple(map(_names, [indexes] if isinstance(indexes, str) else indexes))
