"""Works out how far a reader that goes in chain order may read without missing a row.

A *rewind* records that rows changed in ledgers which a reader may have passed, and the *generation* is the id of the
newest rewind. A ledger is *held* if it is stored at its table's current version.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.formats.cursors import Cursor
from lumen_etl.store.coverage.status import LedgerState, LedgerStates, TableStatus
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import EVENTS, TableSpec

_MAX_CACHED = 10_000

Part = tuple[str, frozenset[str]]
"""A table's name and the contracts to read from it. An empty set means whichever are wanted in each ledger."""


class GapPolicy(Enum):
    """Which missing ledgers a reader may pass. Storing rows in them later gives that reader a rewind."""

    STRICT = auto()
    """The reader passes only ledgers that the operator skipped."""
    PASS_HOLES = auto()
    """It also passes ledgers that are not wanted."""
    PASS_GAPS = auto()
    """It also passes ledgers that are still to be stored, since retention cannot wait for them."""


class MissingLedgers(NamedTuple):
    """A run of consecutive ledgers that are not held. `reason` is the state of the first."""

    ledgers: Span
    reason: LedgerState


@dataclass(frozen=True)
class ReadableLedgers:
    """Says which ledgers one reader can read now, and which missing ones it may pass."""

    states: LedgerStates
    readable: Ranges
    """The ledgers that the reader can scan without waiting, which are mainly the held and the skipped ones."""
    start: int | None
    """The first ledger that is wanted and that retention has kept, or None if there is none."""
    newest: int
    """The highest ledger that is wanted or stored."""
    policy: GapPolicy

    def missing_at(self, ledger: int) -> MissingLedgers | None:
        """Returns the run of unreadable ledgers that starts at this one.

        It returns None if the ledger can be read, or if it is newer than any that is wanted or stored.
        """
        if ledger > self.newest or self.readable.span_of(ledger):
            return None
        end = next((span.first - 1 for span in self.readable if span.first > ledger), self.newest)
        return MissingLedgers(Span(ledger, end), self.states.state_of(ledger) or "unrequested")

    def passable_at(self, ledger: int) -> MissingLedgers | None:
        """Returns the run of missing ledgers from this one on that the reader's policy lets it pass, or None.

        A reader passes none unless a held ledger lies beyond them. That way it is told of them once, and not again at
        each new ledger.
        """
        if self.policy is GapPolicy.STRICT or not (missing := self.missing_at(ledger)):
            return None
        if not any(span.first > ledger for span in self.states.held):
            return None
        if missing.reason != "unrequested" and self.policy is not GapPolicy.PASS_GAPS:
            return None
        in_same_state: Ranges = getattr(self.states, missing.reason)
        span = in_same_state.span_of(ledger)
        return span and MissingLedgers(Span(ledger, span.last), missing.reason)


@dataclass(frozen=True, eq=False)
class Frontier:
    """A snapshot of some tables' coverage and of the rewind generation.

    Rows that are read later belong to the snapshot for as long as it `still_holds`, because covered rows change only
    with a rewind or by retention.
    """

    database: str
    """The start of the database's id, which cursors carry. It is empty until the database is bound to a network."""
    generation: int
    retention_floor: int
    prunings: int
    """A counter that rises each time retention drops ledgers."""
    newest: int
    """The highest ledger that is wanted or stored."""
    tip: int
    """The newest ledger that the network is known to have."""
    statuses: dict[str, TableStatus]
    _cache: dict[tuple[Sequence[Part], GapPolicy], ReadableLedgers] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection, specs: Iterable[TableSpec]) -> "Frontier":
        """Takes a snapshot of these tables and of the events table."""
        with connection.transaction():
            connection.execute("set transaction isolation level repeatable read")
            database, generation, floor, prunings, tip = connection.execute(
                """select (select id from lumen.identity), (select coalesce(max(id), 0) from lumen.rewinds),
                          retention_floor, prunings, chain_tip from lumen.progress"""
            ).fetchall()[0]
            statuses = {spec.name: TableStatus.read(connection, spec) for spec in {EVENTS, *specs}}
        newest = max((span.last for span in statuses[EVENTS.name].extent), default=0)
        name = database.hex[:12] if database else ""
        return cls(name, generation, floor, prunings, newest, max(newest, tip or 0), statuses)

    def still_holds(self, connection: Connection, table: str, span: Span) -> bool:
        """Returns whether the table's rows in the span are still those of this snapshot."""
        query = """select prunings = %s and not exists (select from lumen.rewinds where id > %s and table_name = %s
                                                        and last_ledger >= %s and ledger <= %s)
                   from lumen.progress"""
        return bool(scalar(connection, query, [self.prunings, self.generation, table, *span]))

    def issue(self, cursor: Cursor) -> Cursor:
        """Returns the cursor stamped with this database's id and this generation, ready to be given to a reader."""
        return cursor._replace(database=self.database, generation=self.generation) if self.database else cursor

    def readable(self, parts: Iterable[Part], policy: GapPolicy = GapPolicy.STRICT) -> ReadableLedgers:
        """Returns the ledgers as a reader of all these parts finds them. The result is cached."""
        key = tuple(parts), policy
        if (found := self._cache.get(key)) is None:
            if len(self._cache) > _MAX_CACHED:
                self._cache.clear()
            found = self._cache[key] = self._compute_readable(*key)
        return found

    def _compute_readable(self, parts: Sequence[Part], policy: GapPolicy) -> ReadableLedgers:
        """Works out which ledgers a reader of these tables and contracts can scan without waiting, under its policy."""
        views, starts = list[LedgerStates](), list[int]()
        kept = Ranges([(self.retention_floor, self.newest)])
        for table, contracts in parts:
            status = self.statuses[table]
            views += map(status.states_of, contracts) if contracts else [status.states]
            known = status.wanted_for(contracts) & kept
            # A database can be older than the detail tables, so their readers wait for the first ledger that has them.
            known = known or (Ranges() if status.spec.details and not status.wanted else status.extent & kept)
            starts += [span.first for span in known][:1]
        states = LedgerStates.combine(views, needs_all=policy is GapPolicy.STRICT)
        # The ledgers before the database's first have no state yet.
        earlier = Ranges([(FIRST_LEDGER, self.newest)]) - self.statuses[EVENTS.name].extent
        states = states._replace(pruned=states.pruned | earlier - kept, unrequested=states.unrequested | earlier & kept)
        readable = states.held | states.skipped
        if policy is not GapPolicy.STRICT:
            # If the reader's contracts are no longer wanted, it keeps pace with the contracts that are. It is then
            # at the tip when its own are wanted again.
            last_held = max((span.last for span in states.held), default=0)
            held_for_others = Ranges.union(self.statuses[table].states.held for table, _ in parts)
            readable |= states.unrequested & Ranges([(last_held, self.newest)]) & held_for_others
        return ReadableLedgers(states, readable, min(starts, default=None), self.newest, policy)
