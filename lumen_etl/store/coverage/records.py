"""Reads and writes coverage, the record of which ledgers each table stores, for which contracts and at which version.

A ledger is *held* if it is stored at the table's current version. Retention moves the coverage of the ledgers that it
drops to `lumen.pruned`. An entry's *key* is one contract, EVERY_CONTRACT, or a *group*: the contracts that a selector
such as `--factory` had matched when the rows were written.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from psycopg.types.multirange import Int4Multirange
from psycopg.types.range import Range

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.store.coverage.groups import Group, contracts_of, groups_in, keys_of, keys_within
from lumen_etl.store.coverage.members import resolve_keys
from lumen_etl.store.coverage.scope import EVERY_CONTRACT, Scope
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import TableSpec

ALL_LEDGERS = Span(FIRST_LEDGER, LAST_LEDGER)
OUTDATED = "outdated"  # The version of rows whose inputs changed after they were built.
PLUGIN_SOURCE = "plugin"  # Coverage names this as the source of rows that were built from other rows.
UNVERSIONED = ""  # The version of what retention has dropped.


class CoverageEntry(NamedTuple):
    """The ledgers that a table stores for a contract, a group or EVERY_CONTRACT, at one version and from one source."""

    contract: str
    version: str
    source: str
    ledgers: Ranges


class Stored(NamedTuple):
    """Says that a write gave a table rows of this version, from this source."""

    table: str
    version: str
    source: str


class Coverage:
    """One table's coverage. A contract's own entry overrides a group's, which overrides the one for every contract."""

    def __init__(self, entries: Iterable[CoverageEntry]) -> None:
        self.entries = list(entries)
        self._by_contract: dict[str, list[CoverageEntry]] = defaultdict(list)
        for entry in self.entries:
            self._by_contract[entry.contract].append(entry)
        self._groups = groups_in(self._by_contract)

    def _union(self, contract: str, version: str | None = None) -> Ranges:
        """Returns the ledgers of the entries under exactly this key, at `version` or, for None, at any version."""
        return Ranges.union(e.ledgers for e in self._by_contract.get(contract, ()) if version in (None, e.version))

    def _of_groups_with(self, key: str) -> list[CoverageEntry]:
        """Returns the entries of the groups that include a contract or a group."""
        return [entry for group in self._groups if group.includes(key) for entry in self._by_contract[group]]

    def stored_for(self, key: str) -> Ranges:
        """Returns the ledgers that are stored for a contract or a group, at any version."""
        of_groups = (entry.ledgers for entry in self._of_groups_with(key))
        return Ranges.union([self._union(EVERY_CONTRACT), self._union(key), *of_groups])

    @property
    def stored_for_any(self) -> Ranges:
        """The ledgers that are stored for at least one contract, at any version."""
        return Ranges.union(entry.ledgers for entry in self.entries)

    def by_origin(self, *, from_source: bool) -> "Coverage":
        """Returns either the part whose rows came straight from a source, or the part built from stored inputs."""
        return Coverage(entry for entry in self.entries if (entry.source != PLUGIN_SOURCE) == from_source)

    def has_entry_for(self, contract: str) -> bool:
        """Returns whether any entry is for this contract, by name or through a group."""
        return contract in self._by_contract or bool(self._of_groups_with(contract))

    def current(self, version: str, contracts: Collection[str] = ()) -> Ranges:
        """Returns the ledgers stored at `version` for all of `contracts`, or for every contract if none is given."""
        general = self._union(EVERY_CONTRACT, version)
        if not contracts:
            return general - Ranges.union(e.ledgers for e in self.entries if e.version != version)
        common = Ranges([ALL_LEDGERS])
        for key in keys_of(contracts):
            held = general
            if of_groups := self._of_groups_with(key):
                held |= Ranges.union(entry.ledgers for entry in of_groups)
                held -= Ranges.union(entry.ledgers for entry in of_groups if entry.version != version)
            if isinstance(key, Group):
                stale_parts = (e.ledgers for e in self.entries if e.version != version and key.includes(e.contract))
                common &= held - Ranges.union(stale_parts)
            else:
                common &= held - self._union(key) | self._union(key, version)
        return common

    def scopes(self, within: Scope) -> Iterator[Scope]:
        """Returns the parts of `within` that are stored at any version, as scopes that do not overlap."""
        bounds = Ranges([within.span])
        by_contract = {entry.contract: self._union(entry.contract) & bounds for entry in self.entries}
        return split_into_scopes(by_contract, within.contracts)


def split_into_scopes(by_contract: Mapping[str, Ranges], only: frozenset[str] = frozenset()) -> Iterator[Scope]:
    """Turns each contract's or group's ledgers into scopes that do not overlap.

    The ledgers under EVERY_CONTRACT come first. The rest are cut wherever their set of contracts changes. If `only` is
    not empty, the scopes are limited to those contracts.
    """
    general = by_contract.get(EVERY_CONTRACT, Ranges())
    yield from (Scope(span, only) for span in general)
    by_key: dict[str, Ranges] = defaultdict(Ranges)
    for whole_key, ledgers in by_contract.items():
        for key in keys_within(whole_key, only) if only else [whole_key]:
            by_key[key] |= ledgers - general
    # At each of these ledgers, the keys listed for it join the current scope or leave it.
    toggles: dict[int, set[str]] = defaultdict(set)
    for key, ledgers in by_key.items():
        for span in ledgers:
            toggles[span.first].add(key)
            toggles[span.last + 1].add(key)
    active: frozenset[str] = frozenset()
    for start, end in pairwise(sorted(toggles)):
        active ^= toggles[start]
        if active:
            yield Scope(Span(start, end - 1), contracts_of(active))


def to_multirange(*spans: Span) -> Int4Multirange:
    """Converts spans, which include their last ledger, to PostgreSQL's ranges, which exclude their upper bound."""
    return Int4Multirange([Range(span.first, span.last + 1) for span in spans])


def to_ranges(ledgers: Iterable[Range[int]]) -> Ranges:
    """Converts PostgreSQL's half-open ranges to sets of ledgers."""
    return Ranges((piece.lower, piece.upper - 1) for piece in ledgers if piece.lower and piece.upper)


def coverage_from_rows(connection: Connection, rows: Iterable[tuple[str, str, str, Int4Multirange]]) -> Coverage:
    """Returns the coverage in rows of a key, a version, a source and ledgers. Rows without ledgers are left out."""
    rows = [row for row in rows if row[3]]
    keys = resolve_keys(connection, (row[0] for row in rows))
    return Coverage(CoverageEntry(keys[key], version, source, to_ranges(held)) for key, version, source, held in rows)


def read_coverage(connection: Connection, table: str, within: Span = ALL_LEDGERS) -> Coverage:
    """Returns an append table's coverage within a span. Use `coverage_of` if the table may be a latest table."""
    return read_coverages(connection, [table], within)[table]


def read_coverages(connection: Connection, tables: Iterable[str], within: Span) -> dict[str, Coverage]:
    """Returns the coverage of several append tables within a span, by name, with one query."""
    rows: dict[str, list[tuple[str, str, str, Int4Multirange]]] = {table: [] for table in tables}
    query = """select table_name, contract_id, version, source, ledgers * %(span)s from lumen.coverage
               where table_name = any(%(tables)b) and ledgers && %(span)s order by 2, 3, 4"""
    for row in connection.execute(query, {"span": to_multirange(within), "tables": list(rows)}):
        rows[row[0]].append(row[1:])
    return {table: coverage_from_rows(connection, entries) for table, entries in rows.items()}


def coverage_of(connection: Connection, spec: TableSpec, within: Span = ALL_LEDGERS) -> Coverage:
    """Returns any table's coverage. A latest table has its append table's, less the ledgers it has yet to merge."""
    coverage = read_coverage(connection, spec.latest_of or spec.name, within)
    if not (unmerged := unmerged_ledgers(connection, spec)):
        return coverage
    return Coverage(entry._replace(ledgers=rest) for entry in coverage.entries if (rest := entry.ledgers - unmerged))


def unmerged_ledgers(connection: Connection, spec: TableSpec) -> Ranges:
    """Returns the ledgers that a latest table has yet to merge. An append table has none.

    Call it after reading the coverage. Ledgers are queued in the commit that covers them, so in that order none is
    missed.
    """
    query = "select range_agg(int4range(first_ledger, last_ledger + 1)) from lumen.unmerged where table_name = %s"
    return to_ranges(scalar(connection, query, [spec.name]) or []) if spec.latest_of else Ranges()


def read_pruned(connection: Connection, table: str) -> Coverage:
    """Returns the coverage that retention has dropped from a table. All of it has the version UNVERSIONED."""
    rows = connection.execute("select contract_id, ledgers from lumen.pruned where table_name = %s", [table])
    return coverage_from_rows(connection, ((key, UNVERSIONED, "", ledgers) for key, ledgers in rows))


def highest_floor(connection: Connection) -> int:
    """Returns the ledger below which retention has dropped rows, even if a backfill there has since reset the floor."""
    query = "select greatest(retention_floor, (select max(upper(ledgers)) from lumen.pruned)) from lumen.progress"
    return int(scalar(connection, query))


def watched_ledgers(connection: Connection, spec: TableSpec, contracts: Collection[str]) -> dict[str, Ranges]:
    """Returns, by contract, the ledgers that a table holds, together with those that retention has dropped from it."""
    if not contracts:
        return {}
    source = spec.latest_of or spec.name
    rows = connection.execute(
        """select contract_id, range_agg(ledgers) from
           (select table_name, contract_id, ledgers from lumen.coverage where version = %s and table_name = %s
            union all select * from lumen.pruned where table_name = %s) as watched
           where contract_id = any(%s) or strpos(contract_id, '#') > 0 group by 1""",
        [spec.code_version, source, spec.name if spec.rollup else source, [EVERY_CONTRACT, *contracts]],
    )
    unmerged = unmerged_ledgers(connection, spec)
    watched = coverage_from_rows(connection, ((key, UNVERSIONED, "", ledgers) for key, ledgers in rows))
    general = watched.stored_for(EVERY_CONTRACT) - unmerged
    return {key: watched.stored_for(key) - unmerged if watched.has_entry_for(key) else general for key in contracts}


def record_coverage(connection: Connection, table: str, scope: Scope, version: str, source: str) -> None:
    """Records that a table now stores the scope at this version, in place of what was recorded for the scope before.

    Call it under the publish lock, in the transaction that writes the rows.
    """
    record_coverages(connection, [Stored(table, version, source)], scope)


def record_coverages(connection: Connection, tables: Sequence[Stored], scope: Scope) -> None:
    """Does what `record_coverage` does for several different tables, in as few statements as one takes."""
    if not tables:
        return
    whole = Ranges([scope.span])
    for group in groups_in(scope.contracts):
        # Members may have been found since the write began. Where they have no rows, it has stored all of theirs too.
        query = """select size, (select range_agg(unread) from lumen.members where selector = name and number > %s)
                   from lumen.selectors where name = %s"""
        size, unread = connection.execute(query, [group.size, group.selector]).fetchone() or (0, None)
        lacking = whole & to_ranges(unread or [])
        for key, ledgers in ((group, lacking), (f"{group.selector}#{size}", whole - lacking)):
            if ledgers:
                _replace_entries(connection, tables, [key], ledgers)
    if others := [key for key in scope.coverage_keys if not isinstance(key, Group)]:
        _replace_entries(connection, tables, others, whole)


def _replace_entries(connection: Connection, tables: Sequence[Stored], keys: list[str], ledgers: Ranges) -> None:
    """Records these ledgers under each key, and takes them from the entries that the keys include.

    The keys are some contracts, one group, or EVERY_CONTRACT alone.
    """
    names, versions, sources = map(list, zip(*tables, strict=True))
    parameters: dict[str, object] = {"ledgers": to_multirange(*ledgers), "keys": keys, "first": keys[0]}
    parameters |= {"tables": names, "versions": versions, "sources": sources}
    displaced = connection.execute(
        """update lumen.coverage set ledgers = ledgers - %(ledgers)s
           where table_name = any(%(tables)b) and ledgers && %(ledgers)s
           and (contract_id = any(%(keys)s) or lumen.covers(%(first)s, contract_id))""",
        parameters,
    )
    connection.execute(
        """insert into lumen.coverage as stored
           select name, key, version, source, %(ledgers)s from unnest(%(keys)s::text[]) as key,
               unnest(%(tables)b::text[], %(versions)b::text[], %(sources)b::text[]) as new (name, version, source)
           on conflict (table_name, contract_id, version, source)
           do update set ledgers = stored.ledgers + excluded.ledgers""",
        parameters,
    )
    if displaced.rowcount:
        connection.execute("delete from lumen.coverage where table_name = any(%s) and isempty(ledgers)", [names])


def mark_outdated(connection: Connection, table: str, scope: Scope, *, only_rebuilt: bool = False) -> None:
    """Marks what a plugin's table stores of the scope as stale. Call it under the publish lock.

    With `only_rebuilt`, the rows that were built straight from a source are left as they are.
    """
    coverage = read_coverage(connection, table, scope.span)
    for stored in list((coverage.by_origin(from_source=False) if only_rebuilt else coverage).scopes(scope)):
        record_coverage(connection, table, stored, OUTDATED, PLUGIN_SOURCE)
