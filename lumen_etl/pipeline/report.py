"""Collects what jobs wrote to each table, and what they had to leave out."""

from collections import defaultdict
from dataclasses import dataclass, field

from lumen_etl.errors import LumenError, PluginError, UnavailableError
from lumen_etl.store.write.comparison import WriteOutcome


@dataclass
class TableReport:
    """The sum of the writes to one table."""

    rows: int = 0
    redone: bool = False
    """True if some of the ledgers written were stored already."""
    is_partly_new: bool = False
    """True if some of the ledgers written were not stored yet for all of the job's contracts."""
    changed_at: int | None = None
    """The first ledger whose new rows differ from those that were stored, or None if no stored row changed."""
    error: PluginError | None = None
    """The error that stopped writes to the table, if any."""

    def add(self, other: "WriteOutcome | TableReport") -> None:
        """Adds the counts of a write or of another report. It does not copy an error; `fail` does that."""
        self.rows += other.rows
        self.redone |= other.redone
        self.is_partly_new |= other.is_partly_new
        self.changed_at = min(filter(None, (self.changed_at, other.changed_at)), default=None)

    def fail(self, error: PluginError | None) -> None:
        """Records the error, unless the table has one already."""
        self.error = self.error or error

    @property
    def comparison(self) -> str:
        """A phrase for users that says how the rows written compare with those that were stored before."""
        if self.changed_at:
            return f"changed at ledger {self.changed_at}"
        if not self.redone:
            return "new" if self.is_partly_new else "nothing to write"
        return "partly new, the rest the same" if self.is_partly_new else "identical"


@dataclass
class Report:
    """The outcome of one or more jobs, by table name."""

    tables: dict[str, TableReport] = field(default_factory=lambda: defaultdict(TableReport))
    unavailable: dict[int, UnavailableError] = field(default_factory=dict)
    """An error for each range of ledgers that no source has, keyed by the range's last ledger."""

    def add(self, other: "Report") -> None:
        self.unavailable |= other.unavailable
        for name, table in other.tables.items():
            self.tables[name].add(table)
            self.tables[name].fail(table.error)

    @property
    def problems(self) -> list[LumenError]:
        """The errors that left out some ledgers or a table, but did not stop the job."""
        return [*self.unavailable.values(), *(table.error for table in self.tables.values() if table.error)]
