"""Surveys ledgers before they are stored for a selector, and records the contracts that it finds.

A *selector* such as `factory:C…` or `wasm:any` chooses contracts by a rule, and those that it matches are its
*members*. A *survey* reads ledgers without a filter to find them. Each ledger is surveyed once for each selector.
"""

from collections.abc import Callable, Collection
from contextlib import closing

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.chain.selectors import FACTORY, WASM
from lumen_etl.config.settings import Settings
from lumen_etl.contracts.timeline import is_reference
from lumen_etl.errors import ChainError, SourceError
from lumen_etl.pipeline.selection import scanning
from lumen_etl.pipeline.selection.findings import Findings
from lumen_etl.sources.base import Source
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage import surveys
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing


class Surveyor:
    """Surveys ledgers for one process."""

    def __init__(self, settings: Settings, sources: Sources) -> None:
        self._settings, self._sources = settings, sources
        self.on_progress: Callable[[int, int], None] = lambda ledgers, events: None
        """This is called with the numbers of ledgers and of events that were read for each batch."""
        self._started: set[str] = set()
        """The selectors that have been matched against the code which the database had observed already."""
        self._looked_up: set[str] = set()
        """The contracts whose code the RPC server has been asked for, for the selectors in `_started`."""

    def survey(self, connection: Connection, source: Source, span: Span, selectors: Collection[str]) -> Span:
        """Surveys what these selectors lack of the span, and returns the start of the span that is now surveyed.

        That is less than the span only if the source fails. If it fails at the first ledger, its error is raised.
        """
        statuses = self._start(connection, selectors)
        unsearched = Ranges.union(Ranges([(FIRST_LEDGER, span.first)]) - status.searched for status in statuses)
        for earlier in scanning.extracted_before(self._sources, span.first, selectors) & unsearched:
            assert self._sources.extract
            for part, findings in scanning.search_extract(self._sources.extract, earlier):
                record_findings(connection, selectors, findings, searched=Ranges([part]))
        for needed in Ranges.union(Ranges([span]) - status.surveyed for status in statuses):
            last = needed.first - 1
            found = scanning.survey(self._sources, source, needed, selectors, self._settings.max_protocol)
            try:
                with closing(found):
                    for part, findings in found:
                        self._record(connection, source, selectors, part, findings)
                        last = part.last
            except (SourceError, ChainError):
                if last < span.first:
                    raise
                return Span(span.first, last)
        return span

    def _start(self, connection: Connection, selectors: Collection[str]) -> list[surveys.SelectorStatus]:
        """Returns the selectors' statuses. The first time, it gives them the members that need no survey."""
        statuses = surveys.read_selectors(connection)
        if new := set(selectors) - (self._started & statuses.keys()):
            hashes = [selector.removeprefix(WASM) for selector in new if selector.startswith(WASM)]
            record_findings(connection, new, Findings(executables=surveys.observed_with(connection, hashes)))
            self._started |= new
            self._looked_up.clear()
            statuses = surveys.read_selectors(connection)
        return [statuses[selector] for selector in selectors]

    def _record(
        self, connection: Connection, source: Source, selectors: Collection[str], span: Span, findings: Findings
    ) -> None:
        """Records the survey of one batch, together with what a live source can add about its contracts' code."""
        unknown = findings.of_unknown_code - self._looked_up if source.is_live else set()
        if unknown:
            findings.executables |= self._look_up_code(sorted(unknown))
        record_findings(connection, selectors, findings, searched=Ranges([span]), is_survey=True)
        self._looked_up |= unknown
        self.on_progress(span.size, findings.event_count)

    def _look_up_code(self, contracts: list[str]) -> set[tuple[str, str]]:
        """Returns the contracts' present executables, which ledgers show only when an instance is written."""
        # The import is late because it loads stellar-sdk, which is slow and which reading a lake does not need.
        from lumen_etl.sources.rpc_entries import MAX_KEYS, executable_in, read_instances, read_references

        assert self._sources.rpc
        found: set[tuple[str, str]] = set()
        for start in range(0, len(contracts), MAX_KEYS):
            instances, _ = read_instances(self._sources.rpc, contracts[start : start + MAX_KEYS])
            executables = {contract: executable_in(reading.value) for contract, reading in instances.items()}
            targets = read_references(self._sources.rpc, list(filter(is_reference, set(executables.values()))))
            found.update(executables.items(), ((name, reading.value) for name, reading in targets.items()))
        return found


def record_findings(
    connection: Connection,
    selectors: Collection[str],
    findings: Findings,
    *,
    searched: Ranges | None = None,
    is_survey: bool = False,
) -> None:
    """Adds the contracts that the findings match to each selector's members.

    `searched` are the ledgers whose deployments and upgrades the findings have. `is_survey` says that the findings
    have all else that the selectors need of those ledgers too.
    """
    searched = searched or Ranges()
    with publishing(connection) as publication:
        if references := findings.references:
            findings.executables |= surveys.share_references(connection, references)
        publication.has_changes = False
        for selector in selectors:
            publication.has_changes |= surveys.add_members(connection, selector, findings.matches(selector))
            surveyed = searched if is_survey or selector.startswith(FACTORY) else Ranges()
            created_at = findings.creation_of(selector)
            surveys.record_survey(connection, selector, surveyed=surveyed, searched=searched, created_at=created_at)
        if findings.activity:
            surveys.record_activity(connection, findings.activity)
