"""Describes which ledgers the tables hold, once for each group of tables that hold the same ones.

A gap is ledgers that are wanted and not held. A hole is ledgers that are not wanted, between ranges that are. Stale
ledgers are stored at an older version of the table.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lumen_etl.chain.ranges import Ranges
from lumen_etl.cli.status.text import wrap
from lumen_etl.store.coverage.details import without_diagnostics
from lumen_etl.store.coverage.groups import Group, groups_in
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.schema.tables import EVENTS, RAW_TABLES

_STORED_LINES_SHOWN = 3
_LABEL_WIDTH = 11


class _Line(NamedTuple):
    """One line under a group's names, such as `gaps     30-39 (10 ledgers)`."""

    label: str
    spans: tuple[tuple[int, int], ...]
    remark: str


def describe_groups(tables: Sequence[TableStatus]) -> Iterator[str]:
    """Yields each group's lines: its tables' names, then their ledgers. The group of `events` comes first."""
    groups: dict[tuple[tuple[_Line, ...], tuple[_Line, ...]], list[TableStatus]] = defaultdict(list)
    whole = Ranges.union(
        table.states.held - Ranges.union(table.chosen.values()) for table in tables if table.spec == EVENTS
    )
    left_out = Ranges.union(ledgers for table in tables for ledgers in table.chosen.values()) - whole
    for table in sorted(tables, key=lambda table: (table.spec.name != EVENTS.name, table.spec not in RAW_TABLES)):
        groups[_stored_lines(table), _missing_lines(table, left_out)].append(table)
    for (stored, missing), members in groups.items():
        yield from wrap(", ".join(table.spec.name for table in members))
        for line in stored[:_STORED_LINES_SHOWN]:
            yield from _format(line._replace(remark=line.remark + _name_sources(members, Ranges(line.spans))))
        if len(stored) > _STORED_LINES_SHOWN:
            yield f"  and {len(stored) - _STORED_LINES_SHOWN} more sets of contracts; --json lists them all"
        if not stored:
            yield "  holds    nothing"
        for line in missing:
            yield from _format(line)


def _stored_lines(table: TableStatus) -> tuple[_Line, ...]:
    """Returns a line for each set of contracts that have the same ledgers stored, with stale ledgers apart."""
    stored: dict[tuple[str, str], Ranges] = defaultdict(Ranges)
    for entry in table.coverage.entries:
        label = "holds" if entry.version == table.spec.code_version else "stale"
        stored[label, entry.contract] |= entry.ledgers
    contracts_of: dict[tuple[str, tuple[tuple[int, int], ...]], list[str]] = defaultdict(list)
    for (label, contract), ledgers in sorted(stored.items()):
        contracts_of[label, tuple(ledgers)].append(contract)
    return tuple(_Line(label, spans, _name_contracts(contracts)) for (label, spans), contracts in contracts_of.items())


def _missing_lines(table: TableStatus, left_out: Ranges) -> tuple[_Line, ...]:
    """Returns a line for each reason that the table lacks ledgers. Stale ledgers are not repeated as gaps.

    `left_out` has the ledgers in which `--table` chose only some tables.
    """
    missing = {"gaps": table.gaps - table.states.stale, "skipped": table.states.skipped, "holes": table.holes}
    lines = [_Line(label, tuple(ledgers), f"{ledgers.size:,} ledgers") for label, ledgers in missing.items() if ledgers]
    if undiagnosed := without_diagnostics(table.coverage):
        lines.append(_Line("partial", tuple(undiagnosed), "read without diagnostics, so with no inner calls or errors"))
    if unchosen := (table.states.unrequested - table.holes) & left_out:
        lines.append(_Line("lacks", tuple(unchosen), "not indexed, because --table chose other tables"))
    if unrequested := (table.states.unrequested - table.holes - left_out) & table.known_to_database:
        reason = "read without state; see STATE_INDEXING"
        if table.spec.details:
            reason = "read by an earlier version, or with getEvents; a backfill of whole ledgers adds them"
        lines.append(_Line("lacks", tuple(unrequested), reason))
    return tuple(lines)


def _name_contracts(contracts: Sequence[str]) -> str:
    if EVERY_CONTRACT in contracts:
        return "every contract"
    names = [group.description for group in groups_in(contracts)]
    if named := [contract for contract in contracts if not isinstance(contract, Group)]:
        names.append(f"{len(named)} contracts" if len(named) > 1 else f"{named[0][:6]}...{named[0][-4:]}")
    return ", ".join(names)


def _name_sources(tables: Sequence[TableStatus], ledgers: Ranges) -> str:
    """Returns a remark such as "; from lake". It is empty if none of the tables is read straight from a source."""
    entries = [entry for table in tables if table.spec in RAW_TABLES for entry in table.coverage.entries]
    sources = sorted({entry.source for entry in entries if entry.ledgers & ledgers})
    return f"; from {', '.join(sources)}" if sources else ""


def _format(line: _Line) -> list[str]:
    return wrap(f"{Ranges(line.spans)} ({line.remark})", f"  {line.label}".ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH)
