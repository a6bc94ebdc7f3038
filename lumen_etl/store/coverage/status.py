"""Works out the state of every ledger, for each table and contract. All code that reports or waits for ledgers uses it.

*Coverage* records which ledgers a table stores, and the *wanted* ledgers are those that the operator asked for. A *gap*
is wanted and not held. A *hole* is not wanted, but lies between ledgers that are. The *raw* tables, events and storage
changes, are those that every other table is built from. A table is *chosen* where it is wanted without those.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges, Span
from lumen_etl.store.coverage.groups import Group, groups_in, keys_of
from lumen_etl.store.coverage.members import resolve_keys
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
from lumen_etl.store.coverage.view_coverage import common_coverage, common_wanted
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import CHOSEN_PREFIX, EVENTS, TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec, declared_views, read_sources

LedgerState = Literal["held", "stale", "filling", "skipped", "pruned", "unrequested"]

# Reads what does not depend on the contract: the known ledgers, both kinds of skips, and two fields of the progress.
_TABLE_WIDE_QUERY = """
select (select range_agg(ledgers) from (select ledgers from lumen.coverage where table_name = %(events)s union all
                                        select ledgers from lumen.wanted
                                        where table_name = %(events)s or starts_with(table_name, %(chosen)s)) as known),
       (select ledgers * %(bounds)s from lumen.skipped where table_name = %(table)s),
       (select range_agg(ledgers) * %(bounds)s from lumen.skipped where table_name = any(%(raw)s)),
       retention_floor, follower_next
from lumen.progress"""


class LedgerStates(NamedTuple):
    """The ledgers in each state. Each ledger from the database's first to its last is in exactly one of them."""

    held: Ranges
    """Stored, at the table's current version."""
    stale: Ranges
    """Stored at another version, and waiting to be rebuilt."""
    filling: Ranges
    """Wanted, and not stored yet."""
    skipped: Ranges
    """Given up on by the operator."""
    pruned: Ranges
    """Dropped by retention."""
    unrequested: Ranges
    """Not wanted."""

    @classmethod
    def classify(cls, extent: Ranges, floor: int, **claims: Ranges) -> "LedgerStates":
        """Gives each ledger of `extent` to the first of the `claims` that includes it. Each claim is named for a state.

        A ledger that none includes is pruned if it is below the retention `floor`, and otherwise unrequested.
        """
        states, rest = {}, extent
        for name, ledgers in (claims | {"pruned": Ranges([(FIRST_LEDGER, floor - 1)])}).items():
            states[name], rest = ledgers & rest, rest - ledgers
        return cls(**states, unrequested=rest)

    @classmethod
    def combine(cls, parts: Sequence["LedgerStates"], *, needs_all: bool) -> "LedgerStates":
        """Combines the states of several tables or contracts, giving each ledger the worst state that it has in any
        part.

        Unless the reader `needs_all` parts, a ledger that is held or skipped in one part stays so though it is pruned
        or unrequested in another.
        """
        if len(parts) == 1:
            return parts[0]
        absent, readable = ("pruned", "unrequested"), ("skipped", "held")
        states, taken = {}, Ranges()
        for name in ("filling", "stale", *(absent + readable if needs_all else readable + absent)):
            states[name] = Ranges.union(getattr(part, name) for part in parts) - taken
            taken |= states[name]
        return cls(**states)

    def state_of(self, ledger: int) -> LedgerState | None:
        """Returns a ledger's state, or None if it lies outside the ledgers that these states describe."""
        names: Sequence[LedgerState] = self._fields  # type: ignore[assignment]
        return next((name for name, ledgers in zip(names, self, strict=True) if ledgers.span_of(ledger)), None)


@dataclass(frozen=True)
class TableStatus:
    """Compares one table's coverage with the ledgers that are wanted of it, within some span."""

    spec: TableSpec
    coverage: Coverage
    wanted: dict[str, Ranges]
    """The wanted ledgers by contract, by the group of a selector's members, or under EVERY_CONTRACT."""
    chosen: dict[str, Ranges]
    """The part of `wanted` that is wanted of this table by name, and not together with its inputs."""
    known_to_database: Ranges
    """The ledgers of the span that are wanted or stored, of any table."""
    extent: Ranges
    """The ledgers from the first that is wanted or stored in the database to the last, cut to the span."""
    retention_floor: int
    _ahead_of_follower: Ranges
    """Ledgers that are not wanted yet, but count as filling because a running follower is going to reach them."""
    _table_skips: Ranges
    _raw_skips: Ranges
    _raw_coverage: Coverage
    """The raw table's coverage. It is read only if that table has skips, and is otherwise empty."""
    _states: dict[str, LedgerStates] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection, spec: TableSpec, within: Span = ALL_LEDGERS) -> "TableStatus":
        """Reads a table's status in several queries. Call it in a repeatable-read transaction to get one snapshot."""
        if isinstance(spec, ViewSpec):
            return cls._read_view(connection, spec, within)
        name, bounds = spec.latest_of or spec.name, to_multirange(within)
        rows = connection.execute(
            "select table_name, contract_id, ledgers * %s from lumen.wanted where table_name = any(%s) order by 2",
            [bounds, [spec.wanted_as, spec.chosen_as]],
        ).fetchall()
        wanted, chosen = dict[str, Ranges](), dict[str, Ranges]()
        keys = resolve_keys(connection, (key for _, key, ledgers in rows if ledgers))
        for wanted_as, key, ledgers in rows:
            if ledgers:
                (chosen if wanted_as == spec.chosen_as else wanted)[keys[key]] = to_ranges(ledgers)
        for contract, ledgers in chosen.items():
            chosen[contract] = ledgers - wanted.get(contract, Ranges()) - wanted.get(EVERY_CONTRACT, Ranges())
        wanted |= {
            contract: ledgers | wanted.get(contract, Ranges()) for contract, ledgers in chosen.items() if ledgers
        }
        names = {"events": EVENTS.name, "table": name, "raw": spec.skipped_with, "chosen": CHOSEN_PREFIX}
        *sets, floor, follower_next = connection.execute(_TABLE_WIDE_QUERY, names | {"bounds": bounds}).fetchall()[0]
        known, table_skips, raw_skips = (to_ranges(ledgers or []) for ledgers in sets)
        extent = known.hull & Ranges([within])
        # A follower records what it wants only as it goes, so a backfill can land beyond it while it catches up.
        ahead = (extent - known) & Ranges([(follower_next, within.last)] if follower_next else [])
        if ahead and not lock_holders(connection, Lock.FOLLOWER):
            ahead = Ranges()
        raw_coverage = read_coverage(connection, spec.raw_table, within) if raw_skips else Coverage([])
        coverage = coverage_of(connection, spec, within)
        known &= extent
        return cls(spec, coverage, wanted, chosen, known, extent, floor, ahead, table_skips, raw_skips, raw_coverage)

    @classmethod
    def _read_view(cls, connection: Connection, spec: ViewSpec, within: Span) -> "TableStatus":
        """Returns the status of a plugin's view. It holds nothing if it is broken, or is not in the database."""
        sources = [cls.read(connection, source, within) for source in read_sources(connection, spec) or [EVENTS]]
        stored = declared_views(connection).get(spec.name)
        coverages = [(source.coverage, source.spec.code_version) for source in sources]
        coverage = common_coverage(coverages, stored.code_version) if stored and not stored.error else Coverage([])
        wanted = common_wanted([source.wanted for source in sources])
        chosen = Ranges.union(ledgers for source in sources for ledgers in source.chosen.values())
        return replace(
            sources[0],
            spec=spec,
            coverage=coverage,
            wanted=wanted,
            chosen={contract: ledgers & chosen for contract, ledgers in wanted.items() if ledgers & chosen},
            _table_skips=Ranges.union(source.states.skipped for source in sources),
            _raw_skips=Ranges(),
            _states={},
        )

    def _held(self, contract: str) -> Ranges:
        """Returns the ledgers held for a contract, or for all contracts if it is EVERY_CONTRACT."""
        return self.coverage.current(self.spec.code_version, () if contract == EVERY_CONTRACT else [contract])

    def skipped_for(self, contract: str) -> Ranges:
        """Returns the ledgers that are skipped for a contract.

        A raw table's skips also apply to the tables built from it, but only until the raw ledgers are stored.
        """
        return self._table_skips | self._raw_skips - self._raw_coverage.stored_for(contract)

    @cached_property
    def _missing(self) -> dict[str, Ranges]:
        """By contract, the ledgers that are wanted and not held, including skipped ones."""
        return {contract: ledgers - self._held(contract) for contract, ledgers in self.wanted.items()}

    @cached_property
    def gaps_by_contract(self) -> dict[str, Ranges]:
        """By contract, the ledgers that are wanted, not held and not skipped."""
        return {
            contract: ledgers - self.skipped_for(contract) for contract, ledgers in self._missing.items() if ledgers
        }

    @cached_property
    def gaps(self) -> Ranges:
        """The ledgers that are a gap for at least one contract."""
        return Ranges.union(self.gaps_by_contract.values())

    def gaps_where(self, *, is_chosen: bool) -> dict[str, Ranges]:
        """Returns, by contract, either the gaps in which the table is chosen or the other ones."""
        pairs = ((c, gaps, self.chosen.get(c, Ranges())) for c, gaps in self.gaps_by_contract.items())
        return {contract: gaps & chosen if is_chosen else gaps - chosen for contract, gaps, chosen in pairs}

    def gap_scopes(self, *, is_chosen: bool = False) -> Iterator[Scope]:
        """Returns `gaps_where` as scopes that do not overlap."""
        return split_into_scopes(self.gaps_where(is_chosen=is_chosen))

    @cached_property
    def known(self) -> Ranges:
        """The ledgers that are wanted or stored, for any contract."""
        return Ranges.union([*self.wanted.values(), self.coverage.stored_for_any])

    @property
    def complete(self) -> Ranges:
        """The ledgers held for every contract that is wanted anywhere in the span."""
        common = Ranges([ALL_LEDGERS] if self.wanted else [])
        for contract in self.wanted:
            common &= self._held(contract)
        return common

    @cached_property
    def states(self) -> LedgerStates:
        """The states for a reader that names no contract, and so reads whichever ones are wanted in each ledger."""
        version, stored = self.spec.code_version, self.coverage.stored_for_any
        current = Ranges.union(entry.ledgers for entry in self.coverage.entries if entry.version == version)
        missing = Ranges.union(self._missing.values())
        unstored = Ranges.union(gaps - self.coverage.stored_for(c) for c, gaps in self.gaps_by_contract.items())
        given_up = self._table_skips | self._raw_skips - self._raw_coverage.stored_for_any
        held, skipped = current - missing, (missing | given_up) - self.gaps
        return self._classify(held=held, skipped=skipped, filling=unstored | self._ahead_of_follower, stale=stored)

    def states_of(self, contract: str) -> LedgerStates:
        """Returns the states for a reader of one contract. EVERY_CONTRACT stands for any that is not selected."""
        is_named = (
            contract in self.wanted or self._wanted_groups_with(contract) or self.coverage.has_entry_for(contract)
        )
        key = contract if is_named else EVERY_CONTRACT
        if key not in self._states:
            self._states[key] = self._classify(
                held=self.coverage.current(self.spec.code_version, [key]),
                skipped=self.skipped_for(key),
                stale=self.coverage.stored_for(key),
                filling=self.wanted_for([key]) | self._ahead_of_follower,
            )
        return self._states[key]

    def _classify(self, **claims: Ranges) -> LedgerStates:
        return LedgerStates.classify(self.extent, self.retention_floor, **claims)

    def wanted_for(self, contracts: Collection[str]) -> Ranges:
        """Returns the ledgers that are wanted for any of these contracts, or for any at all if none is given."""
        keys = keys_of(contracts) or self.wanted
        groups = (group for key in keys for group in self._wanted_groups_with(key))
        return Ranges.union(self.wanted.get(key, Ranges()) for key in {EVERY_CONTRACT, *keys, *groups})

    @cached_property
    def _wanted_groups(self) -> list[Group]:
        return groups_in(self.wanted)

    def _wanted_groups_with(self, key: str) -> list[Group]:
        return [group for group in self._wanted_groups if group.includes(key)]

    @cached_property
    def holes(self) -> Ranges:
        """The ledgers that are not wanted, and lie between two that are wanted or stored."""
        # Repairing an old ledger stores its details too, but readers start at the first that is wanted.
        bounds = self.wanted_for(()) if self.spec.details else self.known
        return self.states.unrequested & bounds.hull

    @cached_property
    def holes_by_contract(self) -> dict[str, Ranges]:
        """By contract, the further holes between its wanted ledgers, in which only other contracts are wanted."""
        wanted = {contract: self.wanted_for([contract]) for contract in self.wanted.keys() - {EVERY_CONTRACT}}
        hulls = {contract: ledgers.hull for contract, ledgers in sorted(wanted.items()) if ledgers != ledgers.hull}
        holes = {contract: self.states_of(contract).unrequested & hull - self.holes for contract, hull in hulls.items()}
        return {contract: ledgers for contract, ledgers in holes.items() if ledgers}


def read_table_statuses(connection: Connection) -> list[TableStatus]:
    """Returns the status of every public table, all read from one snapshot."""
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        specs = [*declared_tables(connection).values(), *declared_views(connection).values()]
        return [TableStatus.read(connection, spec) for spec in specs if spec.public]
