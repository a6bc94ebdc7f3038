"""What a job did."""

from collections import defaultdict
from dataclasses import dataclass, field

from lumen_etl.errors import LumenError, PluginError, UnavailableError
from lumen_etl.store.comparison import Outcome


@dataclass
class TableReport:
    rows: int = 0
    redone: bool = False
    changed_at: int | None = None
    error: PluginError | None = None

    def add(self, other: "Outcome | TableReport") -> None:
        self.rows += other.rows
        self.redone |= other.redone
        self.changed_at = min(filter(None, (self.changed_at, other.changed_at)), default=None)

    def fail(self, error: PluginError | None) -> None:
        """The first error is the one kept."""
        self.error = self.error or error

    @property
    def comparison(self) -> str:
        """How the rows compare with those that were there before."""
        return f"changed at ledger {self.changed_at}" if self.changed_at else "identical" if self.redone else "new"


@dataclass
class Report:
    tables: dict[str, TableReport] = field(default_factory=lambda: defaultdict(TableReport))
    unavailable: dict[int, UnavailableError] = field(default_factory=dict)

    def add(self, other: "Report") -> None:
        self.unavailable |= other.unavailable
        for name, table in other.tables.items():
            self.tables[name].add(table)
            self.tables[name].fail(table.error)

    @property
    def problems(self) -> list[LumenError]:
        """What was left out, without stopping the rest."""
        return [*self.unavailable.values(), *(table.error for table in self.tables.values() if table.error)]
