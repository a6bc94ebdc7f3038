"""Checks and restores the totals over all segments: `lumen.contracts`, and the count of stored events."""

from lumen_etl.store.postgres.database import Connection, scalar

_CONTRACTS = """select contract_id, sum(row_count)::int8 as event_count, min(first_ledger) as first_seen_ledger,
                       max(last_ledger) as last_seen_ledger
                from lumen.summaries where table_name = 'events' and contract_id <> '' group by 1"""
_EVENTS = "select coalesce(sum(row_count), 0) from lumen.summaries where table_name = 'events'"


def wrong_contracts(connection: Connection) -> list[str]:
    """Returns the contracts whose event count, first ledger or last ledger is not what their summaries add up to."""
    rows = connection.execute(
        f"""select contract_id from ({_CONTRACTS}) as summed full join lumen.contracts as kept using (contract_id)
            where (summed.event_count, summed.first_seen_ledger, summed.last_seen_ledger)
                  is distinct from (kept.event_count, kept.first_seen_ledger, kept.last_seen_ledger)
            order by 1"""
    )
    return [contract for (contract,) in rows]


def is_event_count_wrong(connection: Connection) -> bool:
    return bool(scalar(connection, f"select events_stored <> ({_EVENTS}) from lumen.progress"))


def restore(connection: Connection) -> None:
    """Sets the totals to what the summaries add up to. Call it under the publish lock."""
    wrong = wrong_contracts(connection)
    connection.execute("delete from lumen.contracts where contract_id = any(%s)", [wrong])
    connection.execute(
        f"""insert into lumen.contracts (contract_id, event_count, first_seen_ledger, last_seen_ledger)
            select * from ({_CONTRACTS}) as summed where contract_id = any(%s)""",
        [wrong],
    )
    connection.execute(f"update lumen.progress set events_stored = ({_EVENTS})")
