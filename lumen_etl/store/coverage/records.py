"""Which ledgers each table holds, for which contracts and at which version."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from psycopg.types.multirange import Int4Multirange
from psycopg.types.range import Range

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import TableSpec

ALL_LEDGERS = Span(FIRST_LEDGER, LAST_LEDGER)
OUTDATED = "outdated"  # The version of rows whose inputs changed after they were built.
UNVERSIONED = ""  # The version of what retention has dropped.


class CoverageEntry(NamedTuple):
    contract: str
    version: str
    source: str
    ledgers: Ranges


class Coverage:
    """One table's coverage. A contract's own entry overrides the one for every contract."""

    def __init__(self, entries: Iterable[CoverageEntry]) -> None:
        self.entries = list(entries)
        self._by_contract: dict[str, list[CoverageEntry]] = defaultdict(list)
        for entry in self.entries:
            self._by_contract[entry.contract].append(entry)

    def _union(self, contract: str, version: str | None = None) -> Ranges:
        return Ranges.union(e.ledgers for e in self._by_contract.get(contract, ()) if version in (None, e.version))

    def held(self, contract: str) -> Ranges:
        """At any version."""
        return self._union(EVERY_CONTRACT) | self._union(contract)

    @property
    def held_for_any(self) -> Ranges:
        """For any contract, at any version."""
        return Ranges.union(entry.ledgers for entry in self.entries)

    def names(self, contract: str) -> bool:
        return contract in self._by_contract

    def current(self, version: str, contracts: Iterable[str] = ()) -> Ranges:
        """The ledgers held at `version` for all of `contracts`, or for every contract if there are none."""
        general = self._union(EVERY_CONTRACT, version)
        if not contracts:
            return general - Ranges.union(e.ledgers for e in self.entries if e.version != version)
        common = Ranges([ALL_LEDGERS])
        for contract in contracts:
            common &= general - self._union(contract) | self._union(contract, version)
        return common

    def scopes(self, within: Scope) -> Iterator[Scope]:
        """What is held of `within`, as scopes that do not overlap."""
        bounds = Ranges([within.span])
        by_contract = {entry.contract: self._union(entry.contract) & bounds for entry in self.entries}
        return split_into_scopes(by_contract, within.contracts)


def split_into_scopes(by_contract: Mapping[str, Ranges], only: frozenset[str] = frozenset()) -> Iterator[Scope]:
    general = by_contract.get(EVERY_CONTRACT, Ranges())
    yield from (Scope(span, only) for span in general)
    toggles: dict[int, set[str]] = defaultdict(set)
    for contract, ledgers in by_contract.items():
        if not only or contract in only:
            for span in ledgers - general:
                toggles[span.first].add(contract)
                toggles[span.last + 1].add(contract)
    active: frozenset[str] = frozenset()
    for start, end in pairwise(sorted(toggles)):
        active ^= toggles[start]
        if active:
            yield Scope(Span(start, end - 1), active)


def to_multirange(*spans: Span) -> Int4Multirange:
    return Int4Multirange([Range(span.first, span.last + 1) for span in spans])


def to_ranges(ledgers: Iterable[Range[int]]) -> Ranges:
    return Ranges((piece.lower, piece.upper - 1) for piece in ledgers if piece.lower and piece.upper)


def read_coverage(connection: Connection, table: str, within: Span = ALL_LEDGERS) -> Coverage:
    rows = connection.execute(
        "select contract_id, version, source, ledgers * %s from lumen.coverage where table_name = %s order by 1, 2, 3",
        [to_multirange(within), table],
    )
    return Coverage(
        CoverageEntry(contract, version, source, to_ranges(held)) for contract, version, source, held in rows if held
    )


def coverage_of(connection: Connection, spec: TableSpec, within: Span = ALL_LEDGERS) -> Coverage:
    """Of any table. A latest table has its append table's, less the ledgers that it has yet to merge."""
    coverage = read_coverage(connection, spec.latest_of or spec.name, within)
    if not (unmerged := _unmerged_ledgers(connection, spec)):
        return coverage
    return Coverage(entry._replace(ledgers=rest) for entry in coverage.entries if (rest := entry.ledgers - unmerged))


def _unmerged_ledgers(connection: Connection, spec: TableSpec) -> Ranges:
    """Read them after the coverage: they are queued in the commit that covers them, and so cannot then be missed."""
    query = "select range_agg(int4range(first_ledger, last_ledger + 1)) from lumen.unmerged where table_name = %s"
    return to_ranges(scalar(connection, query, [spec.name]) or []) if spec.latest_of else Ranges()


def read_pruned(connection: Connection, table: str) -> Coverage:
    """What retention has dropped."""
    rows = connection.execute("select contract_id, ledgers from lumen.pruned where table_name = %s", [table])
    return Coverage(CoverageEntry(contract, UNVERSIONED, "", to_ranges(ledgers)) for contract, ledgers in rows)


def watched_ledgers(connection: Connection, spec: TableSpec, contracts: Collection[str]) -> dict[str, Ranges]:
    """For each contract, the ledgers that have gone into a table, even if retention has since dropped them."""
    if not contracts:
        return {}
    rows = connection.execute(
        """select contract_id, range_agg(ledgers) from
           (select table_name, contract_id, ledgers from lumen.coverage where version = %s
            union all select * from lumen.pruned) as held
           where table_name = %s and contract_id = any(%s) group by 1""",
        [spec.code_version, spec.latest_of or spec.name, [EVERY_CONTRACT, *contracts]],
    )
    unmerged = _unmerged_ledgers(connection, spec)
    held = {contract: to_ranges(ledgers) - unmerged for contract, ledgers in rows}
    general = held.get(EVERY_CONTRACT, Ranges())
    return {contract: general | held[contract] if contract in held else general for contract in contracts}


def record_coverage(connection: Connection, table: str, scope: Scope, version: str, source: str) -> None:
    """Call it under the publish lock, in the transaction that writes the rows."""
    parameters: dict[str, object] = {"table": table, "ledgers": to_multirange(scope.span), "keys": scope.coverage_keys}
    parameters |= {"every": not scope.contracts, "version": version, "source": source}
    displaced = connection.execute(
        """update lumen.coverage set ledgers = ledgers - %(ledgers)s
           where table_name = %(table)s and ledgers && %(ledgers)s and (%(every)s or contract_id = any(%(keys)s))""",
        parameters,
    )
    connection.execute(
        """insert into lumen.coverage as held
           select %(table)s, unnest(%(keys)s::text[]), %(version)s, %(source)s, %(ledgers)s
           on conflict (table_name, contract_id, version, source)
           do update set ledgers = held.ledgers + excluded.ledgers""",
        parameters,
    )
    if displaced.rowcount:
        connection.execute("delete from lumen.coverage where table_name = %s and isempty(ledgers)", [table])
