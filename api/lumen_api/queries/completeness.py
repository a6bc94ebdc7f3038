"""Works out whether a list from a latest table can lack a key.

A latest table has the newest row for each key. A key that last changed in a ledger which is not indexed is missing.
"""

from collections.abc import Collection

from lumen_api.queries.lookups import find_creation
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.plugin.api import ListCoverage
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.schema.tables import TableSpec


def first_possible_ledger(reader: Reader, spec: TableSpec, contract: str) -> int:
    """Returns a ledger before which the contract can have no row: that of its creation, if a plugin knows it."""
    if contract == EVERY_CONTRACT or (creation := find_creation(reader, contract)) is None:
        return FIRST_LEDGER
    # An asset has events before its contract is deployed, but it has no storage.
    return creation.ledger if creation.has_wasm or spec.needs_state else FIRST_LEDGER


def latest_coverage(
    reader: Reader, spec: TableSpec, contracts: Collection[str], *, since: int = 0, as_of: int | None = None
) -> ListCoverage:
    """Returns the coverage of a list of these contracts' keys, or of every contract's if there are none.

    The list is complete only if every ledger from the contracts' creation on has gone into the table. `since` is the
    first ledger that the request's filters allow, and `as_of` the ledger whose values it asks for.
    """
    if (indexed := reader.list_coverage(spec.name, None).ledgers) is None:
        return ListCoverage(None, is_complete=False)
    last = indexed.last if as_of is None else as_of
    first_ledgers = {}
    for contract in contracts or [EVERY_CONTRACT]:
        if (first := max(first_possible_ledger(reader, spec, contract), since)) <= last:
            first_ledgers[contract] = first
    if not first_ledgers:
        return ListCoverage(None, is_complete=True)
    spans = (reader.watched(spec, contract).span_of(first) for contract, first in first_ledgers.items())
    return ListCoverage(Span(min(first_ledgers.values()), last), all(span and span.last >= last for span in spans))
