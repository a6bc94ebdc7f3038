"""Table declarations."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from lumen_etl.store.tables import Column

Transform = Callable[..., pl.DataFrame | pl.LazyFrame]
Names = str | Sequence[str]


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class AppendTable:
    name: str
    description: str
    version: int
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]
    event_names: tuple[str, ...]
    contracts: tuple[str, ...]
    transform: Transform

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.transform).parameters)


@dataclass(frozen=True)
class LatestTable:
    name: str
    description: str
    of: AppendTable
    key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...]


def table(
    *,
    columns: Sequence[Column],
    version: int = 1,
    name: str | None = None,
    events: Names = (),
    contracts: Names = (),
    key: Names = (),
    indexes: Sequence[Names] | str = (),
) -> Callable[[Transform], AppendTable]:
    """Declares an append table, made by the function below it, which also gives its name and description.

    The function's parameters name its inputs, and it returns `event_id` (or `change_id`) and the `columns`.
    `events` and `contracts` narrow the input by event name and contract. `key` tells apart several rows of one
    event. Raise `version` whenever the same ledgers would give other rows.
    """

    def declare(transform: Transform) -> AppendTable:
        return AppendTable(
            name=name or transform.__name__,
            description=inspect.getdoc(transform) or "",
            version=version,
            columns=tuple(columns),
            key=_names(key),
            indexes=_indexes(indexes),
            event_names=_names(events),
            contracts=_names(contracts),
            transform=transform,
        )

    return declare


def latest(
    name: str, *, of: AppendTable, key: Names, indexes: Sequence[Names] | str = (), description: str = ""
) -> LatestTable:
    """Declares a table with the newest row of `of` for each `key`. Rows with a null in the key are left out."""
    described = description or f"The newest row of {of.name} for each {', '.join(_names(key))}."
    return LatestTable(name, described, of, _names(key), _indexes(indexes))


def _indexes(indexes: Sequence[Names] | str) -> tuple[tuple[str, ...], ...]:
    return tuple(map(_names, [indexes] if isinstance(indexes, str) else indexes))
