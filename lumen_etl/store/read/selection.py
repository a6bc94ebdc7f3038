"""Which rows of a table a read is for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.locators import search
from lumen_etl.store.schema.tables import TableSpec

Row = tuple[Any, ...]  # It starts with its ledger and position.


class Condition(NamedTuple):
    sql: str
    parameters: Sequence[Any] = ()
    column: str | None = None
    """Set if this only compares that column with given values, which an index can do."""
    bounded_column: str | None = None
    """Set if this is only a bound on that column."""


def all_of(conditions: Iterable[Condition]) -> Condition:
    return _joined(" and ", list(conditions), "true")


def any_of(conditions: Iterable[Condition]) -> Condition:
    return _joined(" or ", list(conditions), "false")


def _joined(operator: str, conditions: list[Condition], if_empty: str) -> Condition:
    text = operator.join(f"({condition.sql})" for condition in conditions) or if_empty
    return Condition(text, [value for condition in conditions for value in condition.parameters])


@dataclass
class Selection:
    """The contracts, `span`, `conditions` and `row_filter` decide which rows match. `only_ledgers`, `terms` and
    `alternatives` only narrow the search, and must follow from them."""

    spec: TableSpec
    contract: str | None = None
    several_contracts: frozenset[str] = frozenset()
    """Two or more, in place of `contract`."""
    span: Span = ALL_LEDGERS
    conditions: list[Condition] = field(default_factory=list)
    row_filter: Callable[[list[Row]], list[Row]] | None = None
    """For what SQL cannot test, in a table with one row for each event."""
    only_ledgers: Ranges | None = None
    terms: list[search.Term] = field(default_factory=list)
    alternatives: Sequence[Sequence[search.Term]] = ((),)

    @property
    def contracts(self) -> frozenset[str]:
        """None means every contract."""
        return frozenset([self.contract]) if self.contract else self.several_contracts

    def require(self, condition: str, *parameters: Any) -> None:
        self.conditions.append(Condition(condition, parameters))

    def require_equal(self, column: str, value: Any) -> None:
        condition, term = self.equality(column, [value])
        self.conditions.append(condition)
        if term:
            self.terms.append(term)

    def equality(self, column: str, values: Sequence[Any]) -> tuple[Condition, search.Term]:
        """The condition that a stored column holds one of the values, and their locators' keys if it has any."""
        is_located = not self.spec.latest_of and column in self.spec.located_columns
        term = [search.column_key(self.spec.name, column, value, self.contract) for value in values if is_located]
        # The contract's rows in the located ledgers are few. The value's own index holds its rows of every ledger.
        compared = f'"{column}"' + (" || ''" if is_located and self.contract else "")
        if len(values) == 1:
            return Condition(f"{compared} = %s", values, column), term
        return Condition(f"{compared} = any(%s)", [list(values)], column), term

    def require_any(self, alternatives: Sequence[Sequence[search.Term]]) -> None:
        """Narrows the search to where all the terms of one alternative hold."""
        if all(alternatives):
            self.alternatives = alternatives

    def narrow(self, first: int | None, last: int | None) -> None:
        self.span = Span(
            max(self.span.first, first or 0), self.span.last if last is None else min(self.span.last, last)
        )

    def narrow_to(self, ledgers: Ranges) -> None:
        self.only_ledgers = ledgers if self.only_ledgers is None else ledgers & self.only_ledgers
        self.narrow(*next(iter(self.only_ledgers.hull), (1, 0)))

    def parts_of(self, span: Span) -> list[Span]:
        """The parts of a span that can hold a match, oldest first."""
        span = Span(max(span.first, self.span.first), min(span.last, self.span.last))
        if self.only_ledgers is None:
            return [span] if span.size > 0 else []
        return list(self.only_ledgers & Ranges([span]))
