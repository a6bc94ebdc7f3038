"""`status`."""

import json
from typing import Any

from lumen_etl.config.settings import Settings
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.coverage.status import TableStatus, read_notices, read_table_statuses
from lumen_etl.store.postgres.database import Lock, lock_holders, open_database

_ENTRIES_SHOWN = 8


def show_status(settings: Settings, *, as_json: bool) -> None:
    with open_database(settings, only_reads=True) as database, database.connect() as connection:
        progress, tables = read_progress(connection), read_table_statuses(connection)
        following = bool(lock_holders(connection, Lock.FOLLOWER))
        notices = read_notices(connection, tables)
    if as_json:
        summary = {
            "network": database.network and database.network.name,
            "network_passphrase": database.network and database.network.passphrase,
            "partition_ledgers": database.partition_ledgers,
            "following": following,
            "last_processed_ledger": progress.last_ledger,
            "chain_tip_ledger": progress.chain_tip,
            "lag_ledgers": progress.lag,
            "events": progress.events_stored,
            "notices": notices,
            "tables": {table.spec.name: _as_json(table) for table in tables},
        }
        print(json.dumps(summary, default=list, indent=2))
        return
    print(f"Network: {database.network or 'none yet'}")
    if progress.last_ledger is None:
        print("Nothing is indexed. Start with `lumen-etl up` or `lumen-etl backfill`.")
    else:
        follower = f"following, {progress.lag:,} behind the tip" if following else "no follower is running"
        print(f"Newest ledger: {progress.last_ledger} ({follower})\nEvents: {progress.events_stored:,}")
    for table in tables:
        _print_table(table)
    for notice in notices:
        print(f"\n{notice}")


def _as_json(table: TableStatus) -> dict[str, Any]:
    coverage = [
        {"contract_id": e.contract, "version": e.version, "source": e.source, "ledgers": e.ledgers}
        for e in table.coverage.entries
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


def _print_table(table: TableStatus) -> None:
    print(f"\n{table.spec.name} (version {table.spec.code_version})")
    alike: dict[tuple[str, str, str], list[str]] = {}
    for entry in table.coverage.entries:
        alike.setdefault((str(entry.ledgers), entry.source, entry.version), []).append(entry.contract)
    for (ledgers, source, version), contracts in list(alike.items())[:_ENTRIES_SHOWN]:
        who = (
            "every contract"
            if EVERY_CONTRACT in contracts
            else contracts[0]
            if len(contracts) == 1
            else f"{len(contracts)} contracts"
        )
        stale = "" if version == table.spec.code_version else "; stale"
        print(f"  holds    {ledgers} ({who}; from {source}{stale})")
    if len(alike) > _ENTRIES_SHOWN:
        print(f"  and {len(alike) - _ENTRIES_SHOWN} more; --json lists them all")
    for label, ranges in (("gaps", table.gaps), ("skipped", table.states.skipped), ("holes", table.holes)):
        if ranges:
            print(f"  {label:8} {ranges} ({ranges.size:,} ledgers)")
    if unrequested := table.states.unrequested - table.holes:
        print(f"  lacks    {unrequested} (storage changes were not asked for; see STATE_INDEXING)")
