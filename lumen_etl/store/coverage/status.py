"""The state of every ledger, for each table and contract. All that reports or waits for ledgers reads it from here."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.store.coverage.headers import protocol_notice
from lumen_etl.store.coverage.records import (
    ALL_LEDGERS,
    Coverage,
    coverage_of,
    read_coverage,
    split_into_scopes,
    to_multirange,
    to_ranges,
)
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders
from lumen_etl.store.schema.compatibility import stale_notice
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, TableSpec

LedgerState = Literal["held", "stale", "filling", "skipped", "pruned", "unrequested"]

_CONTRACTS_ADVISED = 3
_SHARED = """
select (select range_agg(ledgers) from (select ledgers from lumen.wanted where table_name = %(events)s union all
                                        select ledgers from lumen.coverage where table_name = %(events)s) as known),
       (select ledgers * %(bounds)s from lumen.skipped where table_name = %(own)s),
       (select ledgers * %(bounds)s from lumen.skipped where table_name = %(raw)s),
       retention_floor, follower_next
from lumen.progress"""


class LedgerStates(NamedTuple):
    """Each ledger from the database's first to its last is in exactly one of these."""

    held: Ranges
    """Stored, at the table's current version."""
    stale: Ranges
    """Stored at another version, and waiting to be rebuilt."""
    filling: Ranges
    """Asked for, and not stored yet."""
    skipped: Ranges
    """Given up on by the operator."""
    pruned: Ranges
    """Dropped by retention."""
    unrequested: Ranges
    """Not asked for."""

    @classmethod
    def partition(cls, extent: Ranges, floor: int, **claims: Ranges) -> "LedgerStates":
        """Gives each ledger to the first state that claims it. The others are pruned or unrequested."""
        states, rest = {}, extent
        for name, ledgers in (claims | {"pruned": Ranges([(FIRST_LEDGER, floor - 1)])}).items():
            states[name], rest = ledgers & rest, rest - ledgers
        return cls(**states, unrequested=rest)

    @classmethod
    def combine(cls, parts: Sequence["LedgerStates"], *, needs_all: bool) -> "LedgerStates":
        """For a reader of several tables or contracts, a ledger is in the worst state that it has in any part.
        Unless the reader `needs_all` parts, one that was never asked for does not hold back one that is held."""
        if len(parts) == 1:
            return parts[0]
        absent, readable = ("pruned", "unrequested"), ("skipped", "held")
        states, taken = {}, Ranges()
        for name in ("filling", "stale", *(absent + readable if needs_all else readable + absent)):
            states[name] = Ranges.union(getattr(part, name) for part in parts) - taken
            taken |= states[name]
        return cls(**states)

    def state_of(self, ledger: int) -> LedgerState | None:
        names: Sequence[LedgerState] = self._fields  # type: ignore[assignment]
        return next((name for name, ledgers in zip(names, self, strict=True) if ledgers.span_of(ledger)), None)


@dataclass(frozen=True)
class TableStatus:
    """One table's coverage beside what is wanted of it, within some span."""

    spec: TableSpec
    coverage: Coverage
    wanted: dict[str, Ranges]
    extent: Ranges
    """From the first ledger that is wanted or held in the database to the last."""
    retention_floor: int
    _ahead_of_follower: Ranges
    _own_skips: Ranges
    _raw_skips: Ranges
    _raw_coverage: Coverage
    _states: dict[str, LedgerStates] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection, spec: TableSpec, within: Span = ALL_LEDGERS) -> "TableStatus":
        name, bounds = spec.latest_of or spec.name, to_multirange(within)
        rows = connection.execute(
            "select contract_id, ledgers * %s from lumen.wanted where table_name = %s order by 1",
            [bounds, spec.raw_table],
        )
        wanted = {contract: to_ranges(ledgers) for contract, ledgers in rows if ledgers}
        names = {"events": EVENTS.name, "own": name, "raw": spec.raw_table, "bounds": bounds}
        *sets, floor, follower_next = connection.execute(_SHARED, names).fetchall()[0]
        known, own_skips, raw_skips = (to_ranges(ledgers or []) for ledgers in sets)
        extent = known.hull & Ranges([within])
        # A follower records what it wants only as it goes, so a backfill can land beyond it while it catches up.
        ahead = (extent - known) & Ranges([(follower_next, within.last)] if follower_next else [])
        if ahead and not lock_holders(connection, Lock.FOLLOWER):
            ahead = Ranges()
        raw_coverage = read_coverage(connection, spec.raw_table, within) if raw_skips else Coverage([])
        coverage = coverage_of(connection, spec, within)
        return cls(spec, coverage, wanted, extent, floor, ahead, own_skips, raw_skips, raw_coverage)

    def _current(self, contract: str) -> Ranges:
        return self.coverage.current(self.spec.code_version, () if contract == EVERY_CONTRACT else [contract])

    def given_up(self, contract: str) -> Ranges:
        """Giving up on raw ledgers also excuses the tables built from them, but only until they are stored."""
        return self._own_skips | self._raw_skips - self._raw_coverage.held(contract)

    @cached_property
    def _missing(self) -> dict[str, Ranges]:
        return {contract: ledgers - self._current(contract) for contract, ledgers in self.wanted.items()}

    @cached_property
    def gaps_by_contract(self) -> dict[str, Ranges]:
        return {contract: ledgers - self.given_up(contract) for contract, ledgers in self._missing.items() if ledgers}

    @cached_property
    def gaps(self) -> Ranges:
        """The ledgers that are wanted for some contract, not held at the current version, and not given up on."""
        return Ranges.union(self.gaps_by_contract.values())

    def gap_scopes(self) -> Iterator[Scope]:
        return split_into_scopes(self.gaps_by_contract)

    @cached_property
    def known(self) -> Ranges:
        """The ledgers that are wanted or stored, for any contract."""
        return Ranges.union([*self.wanted.values(), self.coverage.held_for_any])

    @property
    def complete(self) -> Ranges:
        """The ledgers held for every contract that is wanted anywhere in the span."""
        common = Ranges([ALL_LEDGERS] if self.wanted else [])
        for contract in self.wanted:
            common &= self._current(contract)
        return common

    @cached_property
    def states(self) -> LedgerStates:
        """For a reader that names no contract, and so reads whichever were asked for in each ledger."""
        version, stored = self.spec.code_version, self.coverage.held_for_any
        current = Ranges.union(entry.ledgers for entry in self.coverage.entries if entry.version == version)
        missing = Ranges.union(self._missing.values())
        unstored = Ranges.union(gaps - self.coverage.held(c) for c, gaps in self.gaps_by_contract.items())
        given_up = self._own_skips | self._raw_skips - self._raw_coverage.held_for_any
        held, skipped = current - missing, (missing | given_up) - self.gaps
        return self._partition(held=held, skipped=skipped, filling=unstored | self._ahead_of_follower, stale=stored)

    def states_of(self, contract: str) -> LedgerStates:
        """EVERY_CONTRACT stands for any contract that was never asked for by name."""
        key = contract if contract in self.wanted or self.coverage.names(contract) else EVERY_CONTRACT
        if key not in self._states:
            self._states[key] = self._partition(
                held=self.coverage.current(self.spec.code_version, [key]),
                skipped=self.given_up(key),
                stale=self.coverage.held(key),
                filling=self.wanted_for([key]) | self._ahead_of_follower,
            )
        return self._states[key]

    def _partition(self, **claims: Ranges) -> LedgerStates:
        return LedgerStates.partition(self.extent, self.retention_floor, **claims)

    def wanted_for(self, contracts: Collection[str]) -> Ranges:
        """The ledgers asked for, for any of these contracts, or for any at all if none is named."""
        return Ranges.union(self.wanted.get(key, Ranges()) for key in (EVERY_CONTRACT, *(contracts or self.wanted)))

    @cached_property
    def holes(self) -> Ranges:
        """The ledgers that are not asked for, between two that are."""
        return self.states.unrequested & self.known.hull

    @cached_property
    def holes_by_contract(self) -> dict[str, Ranges]:
        """Further holes, in which only other contracts are asked for."""
        wanted = {contract: self.wanted_for([contract]) for contract in self.wanted.keys() - {EVERY_CONTRACT}}
        broken = {contract: ledgers.hull for contract, ledgers in sorted(wanted.items()) if ledgers != ledgers.hull}
        holes = {
            contract: self.states_of(contract).unrequested & hull - self.holes for contract, hull in broken.items()
        }
        return {contract: ledgers for contract, ledgers in holes.items() if ledgers}


def read_table_statuses(connection: Connection) -> list[TableStatus]:
    """Of every public table, from one snapshot."""
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        return [TableStatus.read(connection, spec) for spec in declared_tables(connection).values() if spec.public]


def read_notices(connection: Connection, tables: Sequence[TableStatus]) -> list[str]:
    """What the operator should know, in sentences."""
    notices = *hole_advice(tables), protocol_notice(connection)
    # A latest table is rebuilt with its append table, so it is named only if that one is hidden.
    names = {table.spec.name for table in tables}
    stale = [stale_notice(t.spec, t.coverage) for t in tables if t.states.stale and t.spec.latest_of not in names]
    return [notice for notice in (*notices, *stale) if notice]


def hole_advice(tables: Sequence[TableStatus]) -> list[str]:
    """Names the holes, and the ways past the first of each kind."""
    advice = []
    events = [table for table in tables if table.spec == EVENTS]
    if holes := Ranges.union(table.holes for table in events):
        advice.append(_ways_past(holes, "are not asked for, so readers of the feed stop there", ""))
    if stateless := Ranges.union(table.holes for table in tables) - holes:
        problem = "were read without storage changes, so readers of the tables built from those stop there"
        advice.append(_ways_past(stateless, problem, "", "STATE_INDEXING=true "))
    by_contract = [own for table in events for own in table.holes_by_contract.items()]
    for contract, holes in by_contract[:_CONTRACTS_ADVISED]:
        problem = f"are asked for only for other contracts, so readers that name {contract} stop there"
        advice.append(_ways_past(holes, problem, f" --contract {contract}"))
    return advice


def _ways_past(holes: Ranges, problem: str, option: str, setting: str = "") -> str:
    first, last = next(iter(holes))
    return (
        f"Ledgers {holes} lie between indexed ranges and {problem}. "
        f"Fill them with `{setting}lumen-etl backfill --from {first} --to {last}{option}`, "
        f"give them up with `lumen-etl skip --from {first} --to {last}`, or start those readers at ledger {last + 1}."
    )
