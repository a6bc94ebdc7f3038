"""Makes ledgers wanted in a way that can be undone, for work that may be canceled.

A *request* is the ledgers that one backfill or run made wanted, and that were not wanted before.
"""

from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage.details import read_detail_coverage
from lumen_etl.store.coverage.gaps import record_wanted
from lumen_etl.store.coverage.members import resolve_keys
from lumen_etl.store.coverage.records import read_coverage, to_multirange, to_ranges
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.declarations import raw_tables_in
from lumen_etl.store.schema.tables import CHOSEN_PREFIX, WANTED_DETAILS


class RequestPart(NamedTuple):
    """The ledgers that a request added under one name in `lumen.wanted`, for one contract."""

    table: str
    contract: str
    ledgers: Ranges


def make_request(
    connection: Connection, scope: Scope, *, with_state: bool, only: Collection[str] = ()
) -> list[RequestPart]:
    """Records that the scope is wanted, as `record_wanted` does, and returns what that added."""

    def read_wanted() -> dict[tuple[str, str], Ranges]:
        query = "select table_name, contract_id, ledgers from lumen.wanted where contract_id = any(%s)"
        rows = connection.execute(query, [scope.wanted_keys])
        return {(table, contract): to_ranges(ledgers) for table, contract, ledgers in rows}

    with publishing(connection):
        before = read_wanted()
        record_wanted(connection, scope, with_state=with_state, only=only)
        parts = (RequestPart(*key, ledgers - before.get(key, Ranges())) for key, ledgers in read_wanted().items())
        return [part for part in parts if part.ledgers]


def withdraw_request(connection: Connection, request: list[RequestPart]) -> Ranges:
    """Makes the request's ledgers unwanted again, except those that are stored by now. Returns those it withdrew."""
    with publishing(connection):
        names = {part.table for part in request}
        coverage = {name: read_coverage(connection, name.removeprefix(CHOSEN_PREFIX)) for name in names}
        coverage[WANTED_DETAILS] = read_detail_coverage(connection, raw_tables_in(connection))
        keys = resolve_keys(connection, (part.contract for part in request))
        unstored = [
            part._replace(ledgers=part.ledgers - coverage[part.table].stored_for(keys[part.contract]))
            for part in request
        ]
        connection.cursor().executemany(
            "update lumen.wanted set ledgers = ledgers - %s where table_name = %s and contract_id = %s",
            [(to_multirange(*ledgers), table, contract) for table, contract, ledgers in unstored],
        )
        connection.execute("delete from lumen.wanted where isempty(ledgers)")
    return Ranges.union(part.ledgers for part in unstored)


def save_request(connection: Connection, run_id: str, request: list[RequestPart]) -> None:
    """Stores a run's request, so that another process can withdraw it."""
    connection.cursor().executemany(
        "insert into lumen.requests values (%s, %s, %s, %s)",
        [(run_id, table, contract, to_multirange(*ledgers)) for table, contract, ledgers in request],
    )


def take_request(connection: Connection, run_id: str) -> list[RequestPart]:
    """Deletes a run's saved request and returns it. Its ledgers stay wanted."""
    query = "delete from lumen.requests where run_id = %s returning table_name, contract_id, ledgers"
    rows = connection.execute(query, [run_id])
    return [RequestPart(table, contract, to_ranges(ledgers)) for table, contract, ledgers in rows]


def runs_with_requests(connection: Connection) -> list[str]:
    return [run_id for (run_id,) in connection.execute("select distinct run_id from lumen.requests")]
