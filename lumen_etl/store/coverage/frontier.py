"""How far a reader in chain order may go without missing a row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.coverage.status import LedgerState, LedgerStates, TableStatus
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import EVENTS, TableSpec

_MAX_REMEMBERED = 10_000

Part = tuple[str, frozenset[str]]
"""A table and some contracts. No contracts means all that the operator asked for in each ledger."""


class GapPolicy(Enum):
    """Which missing ledgers a reader may pass. Storing rows in them later gives that reader a rewind."""

    STRICT = auto()
    """Only those that the operator gave up on."""
    PASS_HOLES = auto()
    """Also those that nobody asked for."""
    PASS_GAPS = auto()
    """Also those that are still to be stored, since retention cannot wait for them."""


class MissingLedgers(NamedTuple):
    """Consecutive ledgers that are not held, and the state of the first."""

    ledgers: Span
    reason: LedgerState


@dataclass(frozen=True)
class ReadableLedgers:
    """The ledgers as one reader finds them."""

    states: LedgerStates
    readable: Ranges
    """Those that it can scan without waiting: mainly, those that are held or given up on."""
    start: int | None
    """The first ledger that the operator asked for and that retention has kept."""
    newest: int
    policy: GapPolicy

    def missing_at(self, ledger: int) -> MissingLedgers | None:
        """None if the ledger can be read, or is simply yet to come."""
        if ledger > self.newest or self.readable.span_of(ledger):
            return None
        end = next((span.first - 1 for span in self.readable if span.first > ledger), self.newest)
        return MissingLedgers(Span(ledger, end), self.states.state_of(ledger) or "unrequested")

    def passable_at(self, ledger: int) -> MissingLedgers | None:
        """The missing ledgers from this one on that the reader may pass. It passes none unless there is something
        held to read beyond them, so that it is told of them once, and not at each new ledger."""
        if self.policy is GapPolicy.STRICT or not (missing := self.missing_at(ledger)):
            return None
        if not any(span.first > ledger for span in self.states.held):
            return None
        if missing.reason != "unrequested" and self.policy is not GapPolicy.PASS_GAPS:
            return None
        alike: Ranges = getattr(self.states, missing.reason)
        span = alike.span_of(ledger)
        return span and MissingLedgers(Span(ledger, span.last), missing.reason)


@dataclass(frozen=True, eq=False)
class Frontier:
    """Coverage and rewinds, from one snapshot. Rows read later belong to it for as long as it `still_holds`,
    since covered rows change only with a rewind or by retention."""

    database: str
    generation: int
    retention_floor: int
    prunings: int
    newest: int
    """The highest ledger that is wanted or held."""
    tip: int
    standings: dict[str, TableStatus]
    _remembered: dict[tuple[Sequence[Part], GapPolicy], ReadableLedgers] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection, specs: Iterable[TableSpec]) -> "Frontier":
        with connection.transaction():
            connection.execute("set transaction isolation level repeatable read")
            database, generation, floor, prunings, tip = connection.execute(
                """select (select id from lumen.identity), (select coalesce(max(id), 0) from lumen.rewinds),
                          retention_floor, prunings, chain_tip from lumen.progress"""
            ).fetchall()[0]
            standings = {spec.name: TableStatus.read(connection, spec) for spec in {EVENTS, *specs}}
        newest = max((span.last for span in standings[EVENTS.name].extent), default=0)
        name = database.hex[:12] if database else ""
        return cls(name, generation, floor, prunings, newest, max(newest, tip or 0), standings)

    def still_holds(self, connection: Connection, table: str, span: Span) -> bool:
        """Whether the table's rows in the span are still those of this snapshot."""
        query = """select prunings = %s and not exists (select from lumen.rewinds where id > %s and table_name = %s
                                                        and last_ledger >= %s and ledger <= %s)
                   from lumen.progress"""
        return bool(scalar(connection, query, [self.prunings, self.generation, table, *span]))

    def issue(self, cursor: Cursor) -> Cursor:
        return cursor._replace(database=self.database, generation=self.generation) if self.database else cursor

    def readable(self, parts: Iterable[Part], policy: GapPolicy = GapPolicy.STRICT) -> ReadableLedgers:
        key = tuple(parts), policy
        if (found := self._remembered.get(key)) is None:
            if len(self._remembered) > _MAX_REMEMBERED:
                self._remembered.clear()
            found = self._remembered[key] = self._work_out(*key)
        return found

    def _work_out(self, parts: Sequence[Part], policy: GapPolicy) -> ReadableLedgers:
        views, starts = list[LedgerStates](), list[int]()
        kept = Ranges([(self.retention_floor, self.newest)])
        for table, contracts in parts:
            standing = self.standings[table]
            views += map(standing.states_of, contracts) if contracts else [standing.states]
            known = standing.wanted_for(contracts) & kept or standing.extent & kept
            starts += [span.first for span in known][:1]
        states = LedgerStates.combine(views, needs_all=policy is GapPolicy.STRICT)
        earlier = Ranges([(FIRST_LEDGER, self.newest)]) - self.standings[EVENTS.name].extent
        states = states._replace(pruned=states.pruned | earlier - kept, unrequested=states.unrequested | earlier & kept)
        readable = states.held | states.skipped
        if policy is not GapPolicy.STRICT:
            # While its contracts are not followed, a reader keeps up with those that are, ready for its own.
            later = Ranges([(max((span.last for span in states.held), default=0), self.newest)])
            readable |= states.unrequested & later & Ranges.union(self.standings[t].states.held for t, _ in parts)
        return ReadableLedgers(states, readable, min(starts, default=None), self.newest, policy)
