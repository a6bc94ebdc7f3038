"""Implements `status`, which shows on one screen what needs attention and which ledgers the tables hold."""

import json
from typing import Any

from lumen_etl.cli.status import attention
from lumen_etl.cli.status.groups import describe_groups
from lumen_etl.cli.status.selectors import describe_selectors, selectors_as_json
from lumen_etl.cli.status.text import wrap
from lumen_etl.cli.terminal import printable
from lumen_etl.config.environment import expose_to_plugins
from lumen_etl.config.settings import Settings
from lumen_etl.store.coverage.followed import read_followed_contracts
from lumen_etl.store.coverage.follower_state import FollowerState, follower_notice, read_follower_state
from lumen_etl.store.coverage.groups import keys_of, name_of
from lumen_etl.store.coverage.headers import protocol_notice
from lumen_etl.store.coverage.notices import hole_advice, read_notices
from lumen_etl.store.coverage.progress import IndexerProgress, read_progress
from lumen_etl.store.coverage.status import TableStatus, read_table_statuses
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders, open_database
from lumen_etl.store.schema.view_declarations import declared_with_views
from lumen_etl.store.snapshots.status import read_snapshot_status


def show_status(settings: Settings, *, as_json: bool) -> None:
    with open_database(settings, only_reads=True) as database, database.connect() as connection:
        if database.network:  # A table's version can depend on this variable, and every writer sets it.
            expose_to_plugins(network=database.network.passphrase)
        progress, tables = read_progress(connection), read_table_statuses(connection)
        followed = read_followed_contracts(connection)
        is_following = bool(lock_holders(connection, Lock.FOLLOWER))
        follower = read_follower_state(connection, progress)
        findings = [notice] if (notice := follower_notice(follower, progress)) else []
        findings += _find_problems(settings, connection, progress, tables, is_following=is_following)
        snapshots = read_snapshot_status(connection)
        is_loading = bool(lock_holders(connection, Lock.SNAPSHOT))
        if snapshots.notice and not is_loading:
            findings.append(snapshots.notice)
        notices = read_notices(connection, tables) if as_json else []
        selectors_json, selector_lines = selectors_as_json(connection), list(describe_selectors(connection))
    if as_json:
        summary = {
            "network": database.network and database.network.name,
            "network_passphrase": database.network and database.network.passphrase,
            "partition_ledgers": database.partition_ledgers,
            "following": is_following,
            "follower": follower,
            "followed_contracts": sorted(map(name_of, keys_of(followed))),
            "selectors": selectors_json,
            "last_processed_ledger": progress.last_ledger,
            "chain_tip_ledger": progress.chain_tip,
            "lag_ledgers": progress.lag,
            "events": progress.events_stored,
            "snapshots": [snapshot._asdict() for snapshot in snapshots.loaded],
            "loading_snapshot": is_loading,
            "notices": notices,
            "attention": findings,
            "tables": {table.spec.name: _table_as_json(table) for table in tables},
        }
        print(json.dumps(summary, default=list, indent=2))
        return
    lines = [f"Network: {database.network or 'none yet'}", *wrap(_describe_progress(progress, follower))]
    if described := [*map(str, snapshots.loaded), *(["one is being loaded"] if is_loading else [])]:
        lines += wrap(f"Snapshot: {'; '.join(described)}")
    if findings:
        lines.append("Needs attention:")
        lines += [printable(line) for finding in findings for line in wrap(finding, "- ", "  ")]
    elif progress.last_ledger is not None:
        lines.append("Nothing needs attention.")
    if selector_lines:
        lines += ["", *selector_lines]
    if tables:
        lines += ["", *describe_groups(tables)]
    print("\n".join(lines))


def _find_problems(
    settings: Settings,
    connection: Connection,
    progress: IndexerProgress,
    tables: list[TableStatus],
    *,
    is_following: bool,
) -> list[str]:
    """Returns a paragraph for each thing besides the follower that needs attention, with causes first."""
    findings: list[str] = []
    declared = declared_with_views(connection)
    if attention.has_users_plugins(settings, declared):  # Loading plugins is slow, and the built-in ones cannot fail.
        from lumen_etl.cli.status.plugin_checks import check_plugins

        is_dev_running = bool(lock_holders(connection, Lock.DEV))
        findings += check_plugins(settings, declared, is_following=is_following, is_dev_running=is_dev_running)
    findings += attention.check_upgrade(declared)
    findings += attention.check_views(declared)
    findings += attention.check_gaps(
        settings,
        tables,
        follower_next=progress.follower_next if is_following else None,
        is_backfilling=bool(lock_holders(connection, Lock.BACKFILL)),
    )
    findings += attention.check_stale_tables(tables)
    findings += hole_advice(tables, settings.selection)
    if notice := protocol_notice(connection):
        findings.append(notice)
    return findings


def _describe_progress(progress: IndexerProgress, state: FollowerState) -> str:
    if progress.last_ledger is None:
        return "No ledger is indexed. Start with `lumen-etl up` or `lumen-etl backfill`."
    follower = {
        FollowerState.FOLLOWING: f"following, {progress.lag:,} behind the tip",
        FollowerState.RETRYING: "the follower's source is failing",
        FollowerState.STALLED: "the follower is stalled",
        FollowerState.UNKNOWN: "on a replica",
    }.get(state, "no follower is running")
    return f"Newest ledger: {progress.last_ledger} ({follower}). Events: {progress.events_stored:,}"


def _table_as_json(table: TableStatus) -> dict[str, Any]:
    coverage = [
        {"contract_id": entry.contract, "version": entry.version, "source": entry.source, "ledgers": entry.ledgers}
        for entry in table.coverage.entries
    ]
    return {
        "version": table.spec.code_version,
        "coverage": coverage,
        "gaps": table.gaps,
        "skipped": table.states.skipped,
        "holes": table.holes,
        "states": table.states._asdict(),
        "states_by_contract": {contract: table.states_of(contract)._asdict() for contract in table.wanted},
    }
