"""Rewinds the readers that filter on events' parameters, when stored events gain an interface.

To *enrich* an event is to name its parameters from its contract's interface. That is done when the event is read, so
a reader that filters on parameters has passed over the events whose interface was not known yet. A *moment* is the
start of an operation, and has its ledger in the bits above the lowest 32.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges
from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.timeline import CodePeriod, is_reference
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.records import watched_ledgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.tables import EVENTS

_MAX_SEPARATE_REWINDS = 20
# The stored JSON escapes the quotes in a contract's executables text, so only the list of events can match.
_HAS_EVENTS = """strpos(interface, '"events":[{') > 0"""


@dataclass(frozen=True)
class EnrichmentWatch:
    """Compares which stored events can be enriched before and after a change to what is known of contracts' code.

    Under the publish lock and in one transaction, call `start`, make the change, and call `record_rewinds`.
    """

    _connection: Connection
    _contracts: set[str]
    _watched_ledgers: dict[str, Ranges]
    """By contract, the ledgers whose events had been stored before the change."""
    _periods_before: dict[str, list[CodePeriod]]

    @classmethod
    def start(
        cls,
        connection: Connection,
        observations: contract_versions.Observations,
        codes: Collection[Code],
        scope: Scope | None = None,
    ) -> Self:
        """Reads the state before a change that will store these observations and codes, and the coverage of `scope`.

        It reads only the contracts that the change can affect, and in most ledgers there are none.
        """
        contracts = _affected_contracts(connection, observations, codes)
        if scope and _joins_ranges(connection, scope):
            contracts |= _contracts_declaring_events(connection, scope.contracts)
        watched = watched_ledgers(connection, EVENTS, contracts)
        return cls(connection, contracts, watched, _enrichable_periods(connection, contracts))

    def record_rewinds(self) -> None:
        """Records rewinds for the ledgers whose stored events can be enriched now and could not be before."""
        gained = {}
        for contract, periods in _enrichable_periods(self._connection, self._contracts).items():
            before = self._periods_before.get(contract, [])
            moments = Ranges.union(_new_moments(period, before) for period in periods)
            if (
                ledgers := Ranges((first >> 32, last >> 32) for first, last in moments)
                & self._watched_ledgers[contract]
            ):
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


@contextmanager
def publishing_interfaces(
    connection: Connection, observations: contract_versions.Observations, codes: Collection[Code]
) -> Iterator[None]:
    """Runs a block that stores these observations and codes, in a transaction that holds the publish lock.

    If they change how stored events are enriched, a rewind is recorded, which tells readers to read those again.
    """
    with publishing(connection):
        watch = EnrichmentWatch.start(connection, observations, codes)
        yield
        watch.record_rewinds()


def _enrichable_periods(connection: Connection, contracts: Collection[str]) -> dict[str, list[CodePeriod]]:
    """Returns the periods in which each contract ran code whose interface is known and declares events."""
    if not contracts:
        return {}
    timelines = contract_versions.timelines(connection, contracts)
    executables = {period.executable for periods in timelines.values() for period in periods}
    known = _hashes_declaring_events(connection, executables)
    return {contract: [p for p in periods if p.executable in known] for contract, periods in timelines.items()}


def _new_moments(period: CodePeriod, before: list[CodePeriod]) -> Ranges:
    """Returns the moments of a period that no period of the same code in `before` includes."""
    same_code = Ranges((other.first, other.last) for other in before if other.executable == period.executable)
    return Ranges([(period.first, period.last)]) - same_code


def _hashes_declaring_events(connection: Connection, hashes: Collection[str]) -> set[str]:
    """Returns the WASM hashes among these whose stored interface declares events."""
    query = f"select wasm_hash from lumen.specs where wasm_hash = any(%s) and {_HAS_EVENTS}"
    return {wasm_hash for (wasm_hash,) in connection.execute(query, [list(hashes)])} if hashes else set()


def _affected_contracts(
    connection: Connection, observations: contract_versions.Observations, codes: Collection[Code]
) -> set[str]:
    """Returns the contracts whose enrichment these observations and codes can change.

    They are those observed with code that declares events or with a reference to another contract's choice of code,
    those that use a reference which is observed so, and those that have ever run one of `codes` that declares events.
    """
    observed = {subject: {observation.executable for observation in seen} for subject, seen in observations.items()}
    arriving = {code.wasm_hash for code in codes if code.interface and code.interface.events}
    with_events = arriving | _hashes_declaring_events(connection, set().union(*observed.values()))
    subjects = {
        subject
        for subject, executables in observed.items()
        if executables & with_events or any(map(is_reference, executables))
    }
    contracts = {subject for subject in subjects if not is_reference(subject)}
    if references := list(subjects - contracts):
        query = "select subject from lumen.sightings where starts_with(executable, 'ref:') and executable = any(%s)"
        contracts.update(contract for (contract,) in connection.execute(query, [references]))
    if arriving:
        query = "select contract_id from lumen.versions where wasm_hash = any(%s)"
        contracts.update(contract for (contract,) in connection.execute(query, [list(arriving)]))
    return contracts


def _joins_ranges(connection: Connection, scope: Scope) -> bool:
    """Returns whether the scope may close a break between stored ranges of events.

    Code that is known on one side of the break is then known on the other side too.
    """
    query = """select bool_or(ledgers @> %s::int4) and bool_or(ledgers @> %s::int4)
               from (select table_name, ledgers from lumen.coverage union all
                     select table_name, ledgers from lumen.pruned) as watched where table_name = %s"""
    return bool(scalar(connection, query, [scope.span.first - 1, min(scope.span.last + 1, LAST_LEDGER), EVENTS.name]))


def _contracts_declaring_events(connection: Connection, among: Collection[str]) -> set[str]:
    """Returns the contracts of `among` that have ever run code that declares events. Empty means every contract.

    It adds every contract whose code is chosen by another contract, since such code may declare events too.
    """
    query = f"""select contract_id from lumen.versions
                where wasm_hash in (select wasm_hash from lumen.specs where {_HAS_EVENTS})
                  and (%(all)s or contract_id = any(%(among)s))
                union select subject from lumen.sightings where starts_with(executable, 'ref:')"""
    return {contract for (contract,) in connection.execute(query, {"all": not among, "among": list(among)})}


def _event_ledgers(connection: Connection, contracts: Collection[str]) -> dict[str, Ranges]:
    """Returns, by contract, the ledgers from its first event to its last in each segment."""
    spans = defaultdict(list)
    query = """select contract_id, first_ledger, last_ledger from lumen.summaries
               where table_name = %s and contract_id = any(%s)"""
    for contract, first, last in connection.execute(query, [EVENTS.name, list(contracts)]) if contracts else ():
        spans[contract].append((first, last))
    return {contract: Ranges(bounds) for contract, bounds in spans.items()}
