"""What one write or read covers."""

from dataclasses import dataclass

from psycopg import sql

from lumen_etl.chain.ranges import Span

EVERY_CONTRACT = "*"


@dataclass(frozen=True)
class Scope:
    span: Span
    contracts: frozenset[str] = frozenset()
    """Empty means every contract."""

    @property
    def coverage_keys(self) -> list[str]:
        return sorted(self.contracts) or [EVERY_CONTRACT]

    @property
    def contract_condition(self) -> sql.Composable:
        if not self.contracts:
            return sql.SQL("true")
        return sql.SQL("contract_id = any({}::text[])").format(sorted(self.contracts))

    @property
    def condition(self) -> sql.Composed:
        return sql.SQL("(ledger between {} and {} and {})").format(*self.span, self.contract_condition)
