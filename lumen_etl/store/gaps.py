"""What was asked for, and the gaps in it: ledgers that are wanted, not covered and not given up on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from lumen_etl.ranges import Ranges, Span
from lumen_etl.store import progress
from lumen_etl.store.coverage import ALL_LEDGERS, Coverage, read_coverage, split_into_scopes, to_multirange, to_ranges
from lumen_etl.store.database import Connection, Lock, lock_for_transaction, scalar
from lumen_etl.store.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.tables import CHANGES, EVENTS, TableSpec


def record_wanted(connection: Connection, scope: Scope, *, with_state: bool) -> None:
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        connection.execute(
            """insert into lumen.wanted as asked select name, contract, %s
               from unnest(%s::text[]) as name, unnest(%s::text[]) as contract
               on conflict (table_name, contract_id) do update set ledgers = asked.ledgers + excluded.ledgers""",
            [
                to_multirange(scope.span),
                [EVENTS.name, CHANGES.name] if with_state else [EVENTS.name],
                scope.coverage_keys,
            ],
        )
        connection.execute(
            "update lumen.progress set retention_floor = 0 where retention_floor > %s", [scope.span.first]
        )
        progress.record_change(connection)


@dataclass(frozen=True)
class Standing:
    """One table's coverage beside what is wanted of it, within some span."""

    spec: TableSpec
    coverage: Coverage
    wanted: dict[str, Ranges]
    given_up: Ranges

    @classmethod
    def read(cls, connection: Connection, spec: TableSpec, within: Span = ALL_LEDGERS) -> "Standing":
        name, bounds = spec.latest_of or spec.name, to_multirange(within)
        rows = connection.execute(
            "select contract_id, ledgers * %s from lumen.wanted where table_name = %s order by 1",
            [bounds, spec.raw_table],
        )
        wanted = {contract: to_ranges(ledgers) for contract, ledgers in rows if ledgers}
        query = "select range_agg(ledgers) * %s from lumen.skipped where table_name = any(%s)"
        given_up = scalar(connection, query, [bounds, [name, spec.raw_table]])
        return cls(spec, read_coverage(connection, name, within), wanted, to_ranges(given_up or []))

    def _current(self, contract: str) -> Ranges:
        return self.coverage.current(self.spec.code_version, () if contract == EVERY_CONTRACT else [contract])

    def _missing(self) -> dict[str, Ranges]:
        return {contract: ledgers - self._current(contract) for contract, ledgers in self.wanted.items()}

    @property
    def missing(self) -> Ranges:
        return Ranges.union(self._missing().values())

    @property
    def gaps(self) -> Ranges:
        return self.missing - self.given_up

    @property
    def skipped(self) -> Ranges:
        return self.missing & self.given_up

    @property
    def known(self) -> Ranges:
        """Wanted or held."""
        return Ranges.union([*self.wanted.values(), *(entry.ledgers for entry in self.coverage.entries)])

    def gap_scopes(self) -> Iterator[Scope]:
        return split_into_scopes({contract: ledgers - self.given_up for contract, ledgers in self._missing().items()})

    @property
    def complete(self) -> Ranges:
        """The ledgers held for every contract that is wanted anywhere in the span."""
        common = Ranges([ALL_LEDGERS] if self.wanted else [])
        for contract in self.wanted:
            common &= self._current(contract)
        return common


def skip(connection: Connection, spec: TableSpec, span: Span) -> Ranges:
    """Gives up on a table's gaps in the span, and returns them. Ledgers between wanted ranges count too, since
    the feed waits for them."""
    with connection.transaction():
        lock_for_transaction(connection, Lock.PUBLISH)
        standing = Standing.read(connection, spec)
        known = list(standing.known)
        between = Ranges((one.last + 1, other.first - 1) for one, other in pairwise(known))
        gaps = (standing.gaps | between - standing.given_up) & Ranges([span])
        for gap in gaps:
            connection.execute(
                """insert into lumen.skipped as held values (%s, %s)
                   on conflict (table_name) do update set ledgers = held.ledgers + excluded.ledgers""",
                [spec.latest_of or spec.name, to_multirange(gap)],
            )
        progress.record_change(connection)
    return gaps
