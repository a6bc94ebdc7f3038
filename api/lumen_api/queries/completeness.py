"""Tells whether a list of latest values can lack a key."""

from collections.abc import Collection

from lumen_api.http.replies import ListCoverage
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import scalar
from lumen_etl.store.schema.tables import TableSpec

_FIRST_CHANGE = """select first_ledger from lumen.summaries where table_name = 'contract_state' and contract_id = %s
                   order by segment limit 1"""
# Retention drops the history, but the latest table keeps an instance that has not changed since its creation.
_CREATION = """select ledger, wasm_hash from lumen_rows.contract_state
               where contract_id = %(contract)s and ledger = %(first)s and change_type = 'created'
               union all select ledger, wasm_hash from lumen_rows.contract_state_latest
               where contract_id = %(contract)s and change_type = 'created' limit 1"""


def first_possible_ledger(reader: Reader, spec: TableSpec, contract: str) -> int:
    """No row of the contract can be older. It is the ledger of its creation, if that is indexed."""

    def creation() -> tuple[int, str | None] | None:
        first = scalar(reader.connection, _FIRST_CHANGE, [contract])
        return reader.connection.execute(_CREATION, {"contract": contract, "first": first or 0}).fetchone()

    if contract == EVERY_CONTRACT or "contract_state_latest" not in reader.tables():
        return FIRST_LEDGER
    ledger, wasm_hash = reader.cached(("creation", contract), creation) or (FIRST_LEDGER, None)
    # An asset has events before its contract is deployed.
    return ledger if wasm_hash or spec.needs_state else FIRST_LEDGER


def latest_extent(
    reader: Reader, spec: TableSpec, contracts: Collection[str], *, since: int = 0, as_of: int | None = None
) -> ListCoverage:
    """A key that last changed in a ledger which is not indexed is missing. So the list is complete only if every
    ledger from the contracts' creation on has gone into it. `since` is the filter's first ledger, if it has one."""
    if (asked := reader.list_coverage(spec.name, None).ledgers) is None:
        return ListCoverage(None, is_complete=False)
    last = asked.last if as_of is None else as_of
    firsts = {own: max(first_possible_ledger(reader, spec, own), since) for own in contracts or [EVERY_CONTRACT]}
    if not (firsts := {contract: first for contract, first in firsts.items() if first <= last}):
        return ListCoverage(None, is_complete=True)
    islands = (reader.watched(spec, contract).span_of(first) for contract, first in firsts.items())
    return ListCoverage(Span(min(firsts.values()), last), all(island and island.last >= last for island in islands))
