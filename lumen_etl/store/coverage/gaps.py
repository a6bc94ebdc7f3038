"""Records which ledgers the operator wants, and which they have skipped.

A *gap* is a ledger that is wanted and not held, and only gaps are filled automatically. To *skip* a ledger is to give
up on it, so that readers no longer wait for it.
"""

from collections.abc import Collection

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import to_multirange
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.publishing import publishing
from lumen_etl.store.schema.tables import CHANGES, CHOSEN_PREFIX, EVENTS, RAW_TABLES, WANTED_DETAILS, TableSpec


def record_wanted(
    connection: Connection, scope: Scope, *, with_state: bool, with_details: bool = True, only: Collection[str] = ()
) -> None:
    """Records that the scope's events are wanted, and the rest of its ledgers too if `with_state` is true.

    The rest is the storage changes and, unless `with_details` is false, the detail tables. If `only` names append
    tables, just those are wanted instead. Wanting ledgers below the retention floor resets that floor.
    """
    names = [CHOSEN_PREFIX + name for name in only] or [EVENTS.name]
    if with_state and not only:
        names += [CHANGES.name, WANTED_DETAILS] if with_details else [CHANGES.name]
    with publishing(connection):
        connection.execute(
            """insert into lumen.wanted as asked select name, contract, %s
               from unnest(%s::text[]) as name, unnest(%s::text[]) as contract
               on conflict (table_name, contract_id) do update set ledgers = asked.ledgers + excluded.ledgers""",
            [to_multirange(scope.span), names, scope.wanted_keys],
        )
        connection.execute(
            "update lumen.progress set retention_floor = 0 where retention_floor > %s", [scope.span.first]
        )


def skip(connection: Connection, spec: TableSpec, span: Span) -> Ranges:
    """Skips every ledger of the span at which a reader of the table would wait, and returns those ledgers.

    Skip the raw tables first. Their skips then apply to the tables built from them too, and end when the ledgers are
    stored.
    """
    with publishing(connection) as publication:
        status = TableStatus.read(connection, spec)
        views = [status.states, *map(status.states_of, status.wanted)]
        waited_at = Ranges.union(ledgers for view in views for ledgers in (view.stale, view.filling, view.unrequested))
        skipped = waited_at & status.known.hull & Ranges([span])
        publication.has_changes = bool(skipped)
        if skipped:
            connection.execute(
                """insert into lumen.skipped as stored values (%s, %s)
                   on conflict (table_name) do update set ledgers = stored.ledgers + excluded.ledgers""",
                [spec.latest_of or spec.name, to_multirange(*skipped)],
            )
    return skipped


def end_skips(connection: Connection, specs: Collection[TableSpec], span: Span) -> None:
    """Removes plugin tables' skips from the ledgers of the span that they now hold.

    A table's next version is then built there too. Call it under the publish lock, after recording the coverage.
    """
    query = "select array_agg(table_name) from lumen.skipped where ledgers && %s"
    skipped = scalar(connection, query, [to_multirange(span)]) or []
    for spec in specs:
        if spec.name in skipped and spec not in RAW_TABLES:
            connection.execute(
                "update lumen.skipped set ledgers = ledgers - %s where table_name = %s",
                [to_multirange(*TableStatus.read(connection, spec, span).states.held), spec.name],
            )
