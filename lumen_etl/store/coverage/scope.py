"""Defines a scope: the span of ledgers and the set of contracts that one write or read applies to."""

from dataclasses import dataclass

from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.store.schema.tables import TableSpec

EVERY_CONTRACT = "*"  # Stands for all contracts in `lumen.coverage`, `lumen.wanted` and `lumen.pruned`.


@dataclass(frozen=True)
class Scope:
    """A span of ledgers and a set of contracts."""

    span: Span
    contracts: frozenset[str] = frozenset()
    """An empty set means every contract."""

    def of_rows_in(self, spec: TableSpec) -> "Scope":
        """Returns the scope of the rows that a write of this scope replaces in a table."""
        return Scope(self.span) if spec.spans_contracts else self

    @property
    def coverage_keys(self) -> list[str]:
        """The scope's values of `contract_id` in the coverage tables: its contracts, or EVERY_CONTRACT alone."""
        return sorted(self.contracts) or [EVERY_CONTRACT]

    @property
    def contract_condition(self) -> sql.Composable:
        """An SQL condition that is true for the rows of the scope's contracts, in any ledger."""
        if not self.contracts:
            return sql.SQL("true")
        return sql.SQL("contract_id = any({}::text[])").format(sorted(self.contracts))

    @property
    def condition(self) -> sql.Composed:
        """An SQL condition that is true for the rows in the scope."""
        return sql.SQL("(ledger between {} and {} and {})").format(*self.span, self.contract_condition)
