"""Tells the readers that filter on events' parameters when stored events gain an interface.

Enrichment is worked out when an event is read, so such a reader has passed over the events that had none yet.
"""

from collections import defaultdict
from collections.abc import Collection

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges
from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.timeline import CodePeriod, is_reference
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.records import watched_ledgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import EVENTS

_MAX_SEPARATE_REWINDS = 20
# The stored JSON escapes the quotes in a contract's own text, so only the list of events can match.
_HAS_EVENTS = """strpos(interface, '"events":[{') > 0"""


class EnrichmentWatch:
    """Make one under the publish lock before a change, and call `record_rewinds` after it, in the same transaction.

    The change is these observations and codes, and the coverage of `scope`. Only the contracts that it can affect are
    looked at, and in most ledgers there are none.
    """

    def __init__(
        self,
        connection: Connection,
        observations: contract_versions.Observations,
        codes: Collection[Code],
        scope: Scope | None = None,
    ) -> None:
        self._connection = connection
        self._contracts = _with_new_code(connection, observations, codes)
        if scope and _joins_ranges(connection, scope):
            self._contracts |= _with_event_specs(connection, scope.contracts)
        self._stored = watched_ledgers(connection, EVENTS, self._contracts)
        self._before = self._described()

    def _described(self) -> dict[str, list[CodePeriod]]:
        """The stretches in which each contract had code whose interface is known and has events."""
        if not self._contracts:
            return {}
        timelines = contract_versions.timelines(self._connection, self._contracts)
        known = _having_events(self._connection, {stretch.executable for own in timelines.values() for stretch in own})
        return {contract: [s for s in own if s.executable in known] for contract, own in timelines.items()}

    def record_rewinds(self) -> None:
        gained = {}
        for contract, stretches in self._described().items():
            moments = Ranges.union(_not_in(stretch, self._before.get(contract, [])) for stretch in stretches)
            if ledgers := Ranges((first >> 32, last >> 32) for first, last in moments) & self._stored[contract]:
                gained[contract] = ledgers
        missed = {
            contract: spans
            for contract, ledgers in _event_ledgers(self._connection, gained).items()
            if (spans := list(ledgers & gained[contract]))
        }
        groups = [[contract] for contract in missed] if len(missed) <= _MAX_SEPARATE_REWINDS else [list(missed)]
        for group in groups:
            first, last = min(missed[c][0].first for c in group), max(missed[c][-1].last for c in group)
            rewinds.record(self._connection, rewinds.Rewind(rewinds.ENRICHMENT, first, last, sorted(group)))


def _not_in(stretch: CodePeriod, others: list[CodePeriod]) -> Ranges:
    same_code = Ranges((other.first, other.last) for other in others if other.executable == stretch.executable)
    return Ranges([(stretch.first, stretch.last)]) - same_code


def _having_events(connection: Connection, hashes: Collection[str]) -> set[str]:
    query = f"select wasm_hash from lumen.specs where wasm_hash = any(%s) and {_HAS_EVENTS}"
    return {wasm_hash for (wasm_hash,) in connection.execute(query, [list(hashes)])} if hashes else set()


def _with_new_code(
    connection: Connection, observations: contract_versions.Observations, codes: Collection[Code]
) -> set[str]:
    """The contracts that are sighted with code that has events, or that have had one of these codes."""
    sighted = {subject: {observation.executable for observation in own} for subject, own in observations.items()}
    arriving = {code.wasm_hash for code in codes if code.interface and code.interface.events}
    described = arriving | _having_events(connection, set().union(*sighted.values()))
    subjects = {subject for subject, own in sighted.items() if own & described or any(map(is_reference, own))}
    contracts = {subject for subject in subjects if not is_reference(subject)}
    if references := list(subjects - contracts):
        query = "select subject from lumen.sightings where starts_with(executable, 'ref:') and executable = any(%s)"
        contracts.update(contract for (contract,) in connection.execute(query, [references]))
    if arriving:
        query = "select contract_id from lumen.versions where wasm_hash = any(%s)"
        contracts.update(contract for (contract,) in connection.execute(query, [list(arriving)]))
    return contracts


def _joins_ranges(connection: Connection, scope: Scope) -> bool:
    """Whether the scope may close a hole. Code that is known on one side of it is then known on the other too."""
    query = """select bool_or(ledgers @> %s::int4) and bool_or(ledgers @> %s::int4)
               from (select table_name, ledgers from lumen.coverage union all
                     select table_name, ledgers from lumen.pruned) as watched where table_name = %s"""
    return bool(scalar(connection, query, [scope.span.first - 1, min(scope.span.last + 1, LAST_LEDGER), EVENTS.name]))


def _with_event_specs(connection: Connection, among: Collection[str]) -> set[str]:
    """Those of `among`, or of all contracts if it is empty. Code that another contract chooses is included too."""
    query = f"""select contract_id from lumen.versions
                where wasm_hash in (select wasm_hash from lumen.specs where {_HAS_EVENTS})
                  and (%(all)s or contract_id = any(%(among)s))
                union select subject from lumen.sightings where starts_with(executable, 'ref:')"""
    return {contract for (contract,) in connection.execute(query, {"all": not among, "among": list(among)})}


def _event_ledgers(connection: Connection, contracts: Collection[str]) -> dict[str, Ranges]:
    """From each contract's first event to its last, in each segment."""
    spans = defaultdict(list)
    query = """select contract_id, first_ledger, last_ledger from lumen.summaries
               where table_name = %s and contract_id = any(%s)"""
    for contract, first, last in connection.execute(query, [EVENTS.name, list(contracts)]) if contracts else ():
        spans[contract].append((first, last))
    return {contract: Ranges(own) for contract, own in spans.items()}
