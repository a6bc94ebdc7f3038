"""Finds what the operator should act on. Each finding is a short paragraph that ends with its remedy.

A gap is ledgers that are wanted and not held. A raw table, such as `events`, is read from a source, and plugins build
the other tables from those. A table is stale when its rows were built by another version of it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import entry_points

from lumen_etl.chain.ranges import LAST_LEDGER, Ranges
from lumen_etl.chain.selectors import option_for
from lumen_etl.cli.status.text import list_with_reasons, name_some
from lumen_etl.config.settings import Settings
from lumen_etl.store.coverage.records import OUTDATED, split_into_scopes
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.schema.tables import EVENTS, RAW_TABLES, TableSpec
from lumen_etl.store.schema.view_specs import ViewSpec

_OPTIONS = ("contract_ids", "--contract"), ("factory_ids", "--factory"), ("wasm_hashes", "--wasm")


def has_users_plugins(settings: Settings, declared: Mapping[str, TableSpec]) -> bool:
    """Returns whether any plugin besides the built-in ones is installed, or has a table built by unreleased code."""
    packages = {entry.dist and entry.dist.name for entry in entry_points(group="lumen_etl")}
    return bool(settings.plugins_dir or packages - {"lumen-etl"} or any(spec.unreleased for spec in declared.values()))


def check_upgrade(declared: Mapping[str, TableSpec]) -> Iterator[str]:
    """Reports a database that only an earlier version has written to, whose stale tables are not known yet."""
    if EVENTS.name in declared and any(spec.name not in declared for spec in RAW_TABLES):
        yield "The tables are those of an earlier version. Upgrade them with `lumen-etl rebuild` or `up`."


def check_views(declared: Mapping[str, TableSpec]) -> Iterator[str]:
    """Reports each plugin's view whose query does not work."""
    for spec in declared.values():
        if isinstance(spec, ViewSpec) and spec.error:
            yield f"Plugin error: {spec.error}. Mend its query, and apply that with `lumen-etl rebuild`."


def check_stale_tables(tables: Sequence[TableStatus]) -> Iterator[str]:
    """Reports all the stale tables in one finding, since one command rebuilds them all."""
    shown = {table.spec.name for table in tables}
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        # A latest table is rebuilt with its append table, so it is named only if that one is hidden.
        if table.states.stale and table.spec.latest_of not in shown:
            versions = {entry.version for entry in table.coverage.entries} - {table.spec.code_version}
            reason = "its events were rewritten" if versions == {OUTDATED} else table.spec.last_change
            names_by_reason[reason or "built by another version"].append(table.spec.name)
    if names_by_reason:
        yield f"Some rows are stale: {list_with_reasons(names_by_reason)}. Replace them with `lumen-etl rebuild`."


def check_gaps(
    settings: Settings, tables: Sequence[TableStatus], *, follower_next: int | None, is_backfilling: bool
) -> Iterator[str]:
    """Reports the gaps that need a source, which are those of `--table` and of raw tables, and then the others.

    `follower_next` is the next ledger of a running follower, or None. Ledgers from there on need nobody's attention.
    """
    left_to_follower = Ranges([(follower_next, LAST_LEDGER)] if follower_next else [])
    gaps_of = {table.spec.name: table.gaps - table.states.stale - left_to_follower for table in tables}
    chosen_gaps = {t.spec.name: Ranges.union(t.gaps_where(is_chosen=True).values()) for t in tables}
    if lacking := [table for table in tables if gaps_of[table.spec.name] & chosen_gaps[table.spec.name]]:
        gaps = gaps_of[lacking[0].spec.name] & chosen_gaps[lacking[0].spec.name]
        names = [table.spec.name for table in lacking]
        yield _describe_source_gaps(settings, lacking[0], gaps, names, is_backfilling=is_backfilling)
    gaps_of = {name: gaps - chosen_gaps[name] for name, gaps in gaps_of.items()}
    raw_tables = [table for table in tables if table.spec in RAW_TABLES]
    reported = Ranges()
    for table in sorted(raw_tables, key=lambda table: table.spec != EVENTS):
        if gaps := gaps_of[table.spec.name] - reported:
            yield _describe_source_gaps(settings, table, gaps, [], is_backfilling=is_backfilling)
            reported |= gaps
    unbuilt = {
        table.spec.name: gaps
        for table in tables
        if (gaps := gaps_of[table.spec.name] - gaps_of.get(table.spec.raw_table, Ranges()))
    }
    if unbuilt:
        yield (
            f"Ledgers {Ranges.union(unbuilt.values())} are stored, but missing from {name_some(list(unbuilt))}. "
            "Build them, or see why that fails, with `lumen-etl rebuild`."
        )


def _describe_source_gaps(
    settings: Settings, table: TableStatus, gaps: Ranges, chosen: list[str], *, is_backfilling: bool
) -> str:
    """Names the gaps, and gives the commands for the first. `chosen` has the only tables wanted there, if not all."""
    scopes = split_into_scopes({contract: ledgers & gaps for contract, ledgers in table.gaps_by_contract.items()})
    scope = min(scopes, key=lambda scope: scope.span)
    bounds = f"--from {scope.span.first} --to {scope.span.last}"
    backfill = f"lumen-etl backfill {bounds}"
    # The command must ask for the gap's contracts, whichever ones the settings choose here.
    if (selection := frozenset(scope.wanted_keys if scope.contracts else ())) != settings.selection:
        options = "".join(f" {option_for(name)}" for name in sorted(selection))
        unset = (f"{name.upper()}= " for name, option in _OPTIONS if getattr(settings, name) and option not in options)
        backfill = "".join(unset) + backfill + options
    backfill += "".join(f" --table {name}" for name in chosen)
    if settings.tables and not chosen:
        backfill = f"TABLES= {backfill}"
    if table.spec != EVENTS and not chosen:
        backfill = f"STATE_INDEXING=true {backfill}"
    fill = "A backfill is running. If it leaves them, fill" if is_backfilling else "Fill"
    return (
        f"Ledgers {gaps} are missing from {name_some(chosen or [table.spec.name])}. {fill} them with `{backfill}`, "
        f"or give them up with `lumen-etl skip {bounds}`."
    )
