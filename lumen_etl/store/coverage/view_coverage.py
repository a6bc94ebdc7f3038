"""Combines what the sources of a plugin view hold, and what is wanted of them, into the same for the view.

A *plugin view* is a table that a plugin declares as a SQL query over other tables, its *sources*. It stores nothing, so
it has the ledgers that all of its sources have. *Coverage* is the record of which ledgers a table stores.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage.records import OUTDATED, PLUGIN_SOURCE, Coverage, CoverageEntry
from lumen_etl.store.coverage.scope import EVERY_CONTRACT


def common_coverage(sources: Sequence[tuple[Coverage, str]], version: str) -> Coverage:
    """Returns the ledgers that all the sources store. Each source is a coverage and its table's current version.

    Those ledgers get the view's `version` where every source is current, and are otherwise stale.
    """
    entries = []
    for contract in sorted({entry.contract for coverage, _ in sources for entry in coverage.entries}):
        named = [] if contract == EVERY_CONTRACT else [contract]
        held = reduce(and_, (coverage.current(current, named) for coverage, current in sources))
        stored = reduce(and_, (coverage.stored_for(contract) for coverage, _ in sources))
        by_version = {version: held, OUTDATED: stored - held}
        entries += [CoverageEntry(contract, v, PLUGIN_SOURCE, ledgers) for v, ledgers in by_version.items() if ledgers]
    return Coverage(entries)


def common_wanted(sources: Sequence[Mapping[str, Ranges]]) -> dict[str, Ranges]:
    """Returns, by contract, the ledgers that are wanted of all the sources."""
    wanted = {}
    for contract in sorted({contract for source in sources for contract in source}):
        of_each = (source.get(contract, Ranges()) | source.get(EVERY_CONTRACT, Ranges()) for source in sources)
        if ledgers := reduce(and_, of_each):
            wanted[contract] = ledgers
    return wanted
