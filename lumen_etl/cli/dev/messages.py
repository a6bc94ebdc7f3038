"""Defines what `dev` sends to the process that applies a snapshot of the plugins, and the steps that it reports."""

from dataclasses import dataclass

from lumen_etl.config.settings import Settings
from lumen_etl.pipeline.plugins.handover import Handover
from lumen_etl.pipeline.plugins.snapshots import Snapshot
from lumen_etl.store.postgres.database import Database
from lumen_etl.store.schema.tables import TableSpec

NOT_LOADED = "this file is left out until its error is mended"
"""The message of the ImportError that stands in for a broken file of which there is no good version."""


@dataclass(frozen=True)
class Accepted:
    """The snapshot has passed its trial, and the tables are about to change."""

    specs: dict[str, TableSpec]
    """The table specs that its plugins give, by name."""
    problems: frozenset[str]
    """The errors of plugins that were broken from the start. They do not count against a later save."""


@dataclass(frozen=True)
class Served:
    """The API serves the new rows of the recent ledgers."""


@dataclass(frozen=True)
class Finished:
    """The process has done all that it can."""


@dataclass(frozen=True)
class Rejected:
    """The snapshot is broken."""

    errors: list[str]
    is_fault: bool = False
    """True if the process hung or crashed."""


@dataclass(frozen=True)
class Attempt:
    """A request to apply a snapshot."""

    settings: Settings
    database: Database
    handover: Handover
    snapshot: Snapshot
    changed: set[str]
    """The files that differ from those that the services run."""
    running: Accepted | None
    """What is known of the code that the services run. None when `dev` starts."""

    @property
    def is_new(self) -> bool:
        """False if the services run this snapshot already, so that only its rebuild is to be resumed."""
        return bool(self.changed) or self.running is None
