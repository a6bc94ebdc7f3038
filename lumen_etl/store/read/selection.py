"""Describes which rows of a table a read is for.

A *locator* maps a value to the ledgers that hold it. A *term* is a list of locator keys, of which a row must have one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.locators import locator_index
from lumen_etl.store.schema.fills import filled_value
from lumen_etl.store.schema.tables import TableSpec

Row = tuple[Any, ...]  # A row starts with its ledger and position.


class Condition(NamedTuple):
    """A part of a WHERE clause, with the parameters for its `%s` placeholders."""

    sql: str
    parameters: Sequence[Any] = ()
    column: str | None = None
    """The column, if the condition only tests it for equality with given values, which an index can do."""
    bounded_column: str | None = None
    """The column, if the condition is only an upper or a lower bound on it."""


def all_of(conditions: Iterable[Condition]) -> Condition:
    return _joined(" and ", list(conditions), "true")


def any_of(conditions: Iterable[Condition]) -> Condition:
    return _joined(" or ", list(conditions), "false")


def _joined(operator: str, conditions: list[Condition], if_empty: str) -> Condition:
    text = operator.join(f"({condition.sql})" for condition in conditions) or if_empty
    return Condition(text, [value for condition in conditions for value in condition.parameters])


@dataclass
class Selection:
    """The rows of one table that a reader wants. Its methods narrow it in place.

    The contracts, `span`, `conditions` and `row_filter` decide which rows match. `only_ledgers`, `terms` and
    `alternatives` only tell the reader where to look, so they must never rule out a matching row.
    """

    spec: TableSpec
    contract: str | None = None
    """The one contract whose rows match, if there is exactly one."""
    several_contracts: frozenset[str] = frozenset()
    """The contracts whose rows match, if there are two or more. `contract` is then None."""
    span: Span = ALL_LEDGERS
    conditions: list[Condition] = field(default_factory=list)
    row_filter: Callable[[list[Row]], list[Row]] | None = None
    """Returns the rows that pass a test which SQL cannot make. The table must have one row for each event."""
    only_ledgers: Ranges | None = None
    """The only ledgers that can hold a match, or None if any in `span` can."""
    terms: list[locator_index.Term] = field(default_factory=list)
    """Every matching row satisfies all of these terms."""
    alternatives: Sequence[Sequence[locator_index.Term]] = ((),)
    """Every matching row satisfies all the terms of at least one of these. The default rules nothing out."""

    @property
    def contracts(self) -> frozenset[str]:
        """The contracts whose rows match. An empty set means every contract."""
        return frozenset([self.contract]) if self.contract else self.several_contracts

    def require(self, condition: str, *parameters: Any) -> None:
        """Adds a SQL condition that every matching row must meet."""
        self.conditions.append(Condition(condition, parameters))

    def require_equal(self, column: str, value: Any) -> None:
        """Requires a stored column to equal the value, and uses the column's locators if it has any."""
        condition, term = self.equality(column, [value])
        self.conditions.append(condition)
        if term:
            self.terms.append(term)

    def equality(self, column: str, values: Sequence[Any]) -> tuple[Condition, locator_index.Term]:
        """Returns the condition that a stored column holds one of the values, and the term that locates them.

        The term is empty if the column has no locators. The selection itself is not changed.
        """
        lookup = None if self.spec.latest_of else self.spec.located_columns.get(column)
        term = [locator_index.column_key(self.spec.name, lookup, value, self.contract) for value in values if lookup]
        # Appending '' keeps PostgreSQL off the column's index, which holds the value's rows of every ledger. The
        # contract's index is better, since the contract has few rows in the ledgers that the locators name.
        compared = f'"{column}"' + (" || ''" if lookup and self.contract else "")
        if fill := self.spec.filled_columns.get(column):
            term += [
                locator_index.column_key(self.spec.name, lookup, p, self.contract) for p in fill.placeholders if lookup
            ]
            filled = filled_value(self.spec, fill, column).as_string()
            return Condition(
                f"{compared} = any(%s) and {filled} = any(%s)", [[*values, *fill.placeholders], list(values)]
            ), term
        if len(values) == 1:
            return Condition(f"{compared} = %s", values, column), term
        return Condition(f"{compared} = any(%s)", [list(values)], column), term

    def require_any(self, alternatives: Sequence[Sequence[locator_index.Term]]) -> None:
        """Narrows the search to the ledgers where all the terms of at least one alternative hold.

        It does nothing if an alternative has no terms, since that one can hold anywhere.
        """
        if all(alternatives):
            self.alternatives = alternatives

    def narrow(self, first: int | None, last: int | None) -> None:
        """Narrows `span` to the ledgers from `first` to `last`. None leaves that end as it is."""
        self.span = Span(
            max(self.span.first, first or 0), self.span.last if last is None else min(self.span.last, last)
        )

    def narrow_to(self, ledgers: Ranges) -> None:
        """Narrows the selection to these ledgers."""
        self.only_ledgers = ledgers if self.only_ledgers is None else ledgers & self.only_ledgers
        empty_span = (1, 0)
        self.narrow(*next(iter(self.only_ledgers.hull), empty_span))

    def parts_of(self, span: Span) -> list[Span]:
        """Returns the parts of a span that can hold a match, oldest first."""
        span = Span(max(span.first, self.span.first), min(span.last, self.span.last))
        if self.only_ledgers is None:
            return [span] if span.size > 0 else []
        return list(self.only_ledgers & Ranges([span]))
