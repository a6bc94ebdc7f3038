"""How far a reader in chain order may go without missing a row."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lumen_etl.cursors import Cursor
from lumen_etl.ranges import Ranges, Span
from lumen_etl.store.database import Connection
from lumen_etl.store.gaps import Standing
from lumen_etl.store.scope import EVERY_CONTRACT
from lumen_etl.store.tables import EVENTS, TableSpec

_MAX_GROUNDS = 10_000
_MARKS = "(select coalesce(max(id), 0) from lumen.rewinds), retention_floor"


class Ground(NamedTuple):
    """For some tables and contracts."""

    passable: Ranges
    skipped: Ranges
    """The part of that which the operator gave up on."""
    start: int | None
    """The first ledger that the operator asked for."""

    @classmethod
    def shared_by(cls, grounds: Sequence["Ground"]) -> "Ground":
        if len(grounds) == 1:
            return grounds[0]
        passable = grounds[0].passable
        for ground in grounds[1:]:
            passable &= ground.passable
        starts = [ground.start for ground in grounds if ground.start]
        return cls(passable, Ranges.union(ground.skipped for ground in grounds), min(starts, default=None))


@dataclass(frozen=True, eq=False)
class Frontier:
    """Coverage and rewinds, from one snapshot. Rows read later belong to it for as long as it `still_holds`,
    since covered rows change only with a rewind or by retention."""

    database: str
    generation: int
    retention_floor: int
    newest: int
    """The highest ledger that is wanted or held."""
    tip: int
    standings: dict[str, Standing]
    _grounds: dict[tuple[str, Collection[str]], Ground] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection, specs: Iterable[TableSpec]) -> "Frontier":
        with connection.transaction():
            connection.execute("set transaction isolation level repeatable read")
            database, generation, floor, tip = connection.execute(
                f"select (select id from lumen.identity), {_MARKS}, chain_tip from lumen.progress"
            ).fetchall()[0]
            standings = {spec.name: Standing.read(connection, spec) for spec in {EVENTS, *specs}}
        newest = max((span.last for span in standings[EVENTS.name].known), default=0)
        return cls(database.hex[:12] if database else "", generation, floor, newest, max(newest, tip or 0), standings)

    def still_holds(self, connection: Connection) -> bool:
        marks = connection.execute(f"select {_MARKS} from lumen.progress").fetchall()[0]
        return marks == (self.generation, self.retention_floor)

    def issue(self, cursor: Cursor) -> Cursor:
        return cursor._replace(database=self.database, generation=self.generation) if self.database else cursor

    def ground(self, table: str, contracts: frozenset[str] = frozenset()) -> Ground:
        """No contracts means all that the operator asked for in each ledger."""
        if (ground := self._grounds.get((table, contracts))) is None:
            if len(self._grounds) > _MAX_GROUNDS:
                self._grounds.clear()
            standing = self.standings[table]
            version, coverage = standing.spec.code_version, standing.coverage
            if contracts:
                held = coverage.current(version, contracts)
            else:
                held = Ranges.union(e.ledgers for e in coverage.entries if e.version == version) - standing.missing
            asked = [standing.wanted.get(key, Ranges()) for key in (EVERY_CONTRACT, *(contracts or standing.wanted))]
            known = Ranges.union(asked) or held or self.standings[EVENTS.name].known
            start = next((span.first for span in known), None)
            ground = self._grounds[table, contracts] = Ground(held | standing.given_up, standing.given_up - held, start)
        return ground

    def hole_at(self, ground: Ground, ledger: int) -> Span | None:
        """None if the ledger can be passed, or is simply yet to come."""
        if ledger > self.newest or ground.passable.span_of(ledger):
            return None
        return Span(ledger, next((span.first - 1 for span in ground.passable if span.first > ledger), self.newest))
