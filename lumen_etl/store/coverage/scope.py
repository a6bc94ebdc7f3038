"""Defines a scope: the span of ledgers and the set of contracts that one write or read applies to."""

from dataclasses import dataclass

from psycopg import sql

from lumen_etl.chain.ranges import Span
from lumen_etl.store.coverage.groups import Group, groups_in, keys_of, name_of
from lumen_etl.store.schema.tables import TableSpec

EVERY_CONTRACT = "*"  # Stands for all contracts in `lumen.coverage`, `lumen.wanted` and `lumen.pruned`.
_MAX_MEMBERS_LISTED = 200  # A statement reads a larger group from `lumen.members`, and does not list it.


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
        """The scope's values of `contract_id` in coverage: its contracts and groups, or EVERY_CONTRACT alone."""
        return sorted(keys_of(self.contracts)) or [EVERY_CONTRACT]

    @property
    def wanted_keys(self) -> list[str]:
        """The scope's values of `contract_id` in `lumen.wanted`, where a selector stands for its future members too."""
        return [name_of(key) for key in self.coverage_keys]

    @property
    def contract_condition(self) -> sql.Composable:
        """An SQL condition that is true for the rows of the scope's contracts, in any ledger."""
        return self.contract_condition_on("contract_id")

    def contract_condition_on(self, column: str) -> sql.Composable:
        """Returns an SQL condition that is true if the column has one of the scope's contracts."""
        if not self.contracts:
            return sql.SQL("true")
        listed = sql.SQL(column + " = any({}::text[])")
        if len(self.contracts) <= _MAX_MEMBERS_LISTED or not (groups := groups_in(self.contracts)):
            return listed.format(sorted(self.contracts))
        member = sql.SQL(column + " in (select contract_id from lumen.members where selector = {} and number <= {})")
        named = [listed.format(names)] if (names := [k for k in self.coverage_keys if not isinstance(k, Group)]) else []
        members = (member.format(group.selector, group.size) for group in groups)
        return sql.SQL("({})").format(sql.SQL(" or ").join([*named, *members]))

    @property
    def condition(self) -> sql.Composed:
        """An SQL condition that is true for the rows in the scope."""
        return sql.SQL("(ledger between {} and {} and {})").format(*self.span, self.contract_condition)
