"""Records what the operator asks for, and what they give up on."""

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import to_multirange
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.tables import CHANGES, EVENTS, RAW_TABLES, TableSpec


def record_wanted(connection: Connection, scope: Scope, *, with_state: bool) -> None:
    with publishing(connection):
        connection.execute(
            """insert into lumen.wanted as asked select name, contract, %s
               from unnest(%s::text[]) as name, unnest(%s::text[]) as contract
               on conflict (table_name, contract_id) do update set ledgers = asked.ledgers + excluded.ledgers""",
            [
                to_multirange(scope.span),
                [EVENTS.name, CHANGES.name] if with_state else [EVENTS.name],
                scope.coverage_keys,
            ],
        )
        connection.execute(
            "update lumen.progress set retention_floor = 0 where retention_floor > %s", [scope.span.first]
        )


def skip(connection: Connection, spec: TableSpec, span: Span) -> Ranges:
    """Gives up on every ledger of the span at which a reader of the table would wait, and returns those ledgers.

    Skip the raw tables first. Their skips then stand for the other tables' too, and end when the ledgers are stored.
    """
    with publishing(connection) as publication:
        standing = TableStatus.read(connection, spec)
        views = [standing.states, *map(standing.states_of, standing.wanted)]
        waited_at = Ranges.union(ledgers for own in views for ledgers in (own.stale, own.filling, own.unrequested))
        skipped = waited_at & standing.known.hull & Ranges([span])
        publication.has_changes = bool(skipped)
        if skipped:
            connection.execute(
                """insert into lumen.skipped as held values (%s, %s)
                   on conflict (table_name) do update set ledgers = held.ledgers + excluded.ledgers""",
                [spec.latest_of or spec.name, to_multirange(*skipped)],
            )
    return skipped


def end_skips(connection: Connection, spec: TableSpec, span: Span) -> None:
    """Forgets that a plugin's table was given up on where it is now built, so that its next version is built there
    too. Call it under the publish lock, after recording the coverage."""
    query = "select ledgers && %s from lumen.skipped where table_name = %s"
    if spec not in RAW_TABLES and scalar(connection, query, [to_multirange(span), spec.name]):
        connection.execute(
            "update lumen.skipped set ledgers = ledgers - %s where table_name = %s",
            [to_multirange(*TableStatus.read(connection, spec, span).states.held), spec.name],
        )
