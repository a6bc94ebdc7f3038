"""What a job did."""

from collections import defaultdict
from dataclasses import dataclass, field

from lumen_etl.errors import LumenError, PluginError, UnavailableError
from lumen_etl.store.write.comparison import WriteOutcome


@dataclass
class TableReport:
    rows: int = 0
    redone: bool = False
    is_partly_new: bool = False
    changed_at: int | None = None
    error: PluginError | None = None

    def add(self, other: "WriteOutcome | TableReport") -> None:
        self.rows += other.rows
        self.redone |= other.redone
        self.is_partly_new |= other.is_partly_new
        self.changed_at = min(filter(None, (self.changed_at, other.changed_at)), default=None)

    def fail(self, error: PluginError | None) -> None:
        """The first error is the one kept."""
        self.error = self.error or error

    @property
    def comparison(self) -> str:
        """How the rows compare with those that were there before."""
        if self.changed_at:
            return f"changed at ledger {self.changed_at}"
        return "new" if not self.redone else "partly new, the rest the same" if self.is_partly_new else "identical"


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
