"""Writes the notices that tell an operator about holes, stale tables and a protocol that is newer than was tested.

A *hole* is a run of ledgers that are not wanted, between ledgers that are. Readers of the feed stop at one. A table is
*stale* where its rows were built by another version of its code.
"""

from collections.abc import Sequence

from lumen_etl.chain.ranges import Ranges
from lumen_etl.chain.selectors import option_for
from lumen_etl.store.coverage.groups import Group, name_of
from lumen_etl.store.coverage.headers import protocol_notice
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.compatibility import stale_notice
from lumen_etl.store.schema.tables import EVENTS

_MAX_CONTRACTS_ADVISED = 3
_MAX_FILTER_OPTIONS = 10


def read_notices(connection: Connection, tables: Sequence[TableStatus]) -> list[str]:
    """Returns every notice for these tables, each as text that is ready to show."""
    notices = *hole_advice(tables), protocol_notice(connection)
    # A latest table is rebuilt with its append table, so it is named only if that one is hidden.
    names = {table.spec.name for table in tables}
    stale = [stale_notice(t.spec, t.coverage) for t in tables if t.states.stale and t.spec.latest_of not in names]
    return [notice for notice in (*notices, *stale) if notice]


def hole_advice(tables: Sequence[TableStatus], in_settings: frozenset[str] = frozenset()) -> list[str]:
    """Returns a notice for each kind of hole, with the commands that fill or skip the first one.

    The kinds are ledgers not wanted of the tables that `--table` chose, ledgers not wanted at all, ledgers read without
    storage changes or without details, and ledgers wanted only for other contracts. `in_settings` is the contract
    filter that a command gets without options.
    """
    advice = []
    chosen = [table for table in tables if any(table.chosen.values())]
    if holes := Ranges.union(table.holes for table in chosen):
        names = [table.spec.name for table in chosen if table.holes]
        problem = f"are not asked for of {', '.join(names)}, so readers of the feed stop there"
        options = _filter_options(chosen, holes, in_settings) + "".join(f" --table {name}" for name in names)
        advice.append(_describe_holes(holes, problem, options))
    tables = [table for table in tables if not any(table.chosen.values())]
    events = [table for table in tables if table.spec == EVENTS]
    if holes := Ranges.union(table.holes for table in events):
        problem = "are not asked for, so readers of the feed stop there"
        advice.append(_describe_holes(holes, problem, _filter_options(events, holes, in_settings)))
    if without_state := Ranges.union(table.holes for table in tables if not table.spec.details) - holes:
        problem = "were read without storage changes, so readers of the tables built from those stop there"
        options = _filter_options(tables, without_state, in_settings)
        advice.append(_describe_holes(without_state, problem, options, "STATE_INDEXING=true "))
    if without_details := Ranges.union(table.holes for table in tables) - holes - without_state:
        problem = "were stored before there were tables of transactions, calls and trades, whose readers stop there"
        advice.append(_describe_holes(without_details, problem, _filter_options(tables, without_details, in_settings)))
    by_contract = [pair for table in events for pair in table.holes_by_contract.items()]
    for contract, holes in by_contract[:_MAX_CONTRACTS_ADVISED]:
        named = f"one of the {contract.description}" if isinstance(contract, Group) else contract
        problem = f"are asked for only for other contracts, so readers that name {named} stop there"
        advice.append(_describe_holes(holes, problem, f" {option_for(name_of(contract))}"))
    return advice


def _filter_options(tables: Sequence[TableStatus], holes: Ranges, in_settings: frozenset[str]) -> str:
    """Returns the options for the contract filters on either side of the first hole.

    Without them, the suggested backfill would store every contract. A long filter is left to the settings.
    """
    first, last = next(iter(holes))
    names = set[str]()
    for ledger in (first - 1, last + 1):
        wanted = {name_of(key) for table in tables for key, ledgers in table.wanted.items() if ledgers.span_of(ledger)}
        if EVERY_CONTRACT not in wanted:
            names |= wanted
    if names == in_settings or len(names) > _MAX_FILTER_OPTIONS:
        return ""
    return "".join(f" {option_for(name)}" for name in sorted(names))


def _describe_holes(holes: Ranges, problem: str, option: str, setting: str = "") -> str:
    """Words one notice. `option` is added after the backfill command that it suggests, and `setting` before it."""
    first, last = next(iter(holes))
    return (
        f"Ledgers {holes} lie between indexed ranges and {problem}. "
        f"Fill them with `{setting}lumen-etl backfill --from {first} --to {last}{option}`, "
        f"give them up with `lumen-etl skip --from {first} --to {last}`, or start those readers at ledger {last + 1}."
    )
