"""Drops tombstones under retention. A *tombstone* is a latest table's row that only says that its key was deleted.

A tombstone stops an older row that is backfilled later from becoming its key's newest. Two rules keep that true once
the tombstone is gone:

- It is dropped only if every ledger of the key's *life*, from its creation to its deletion, was read and has been
  pruned. Then no ledger that is still to be read holds a row of that life. The key's history is gone by then, so its
  first row is noted in `lumen.first_rows` before it is pruned.
- Reading those pruned ledgers again adds no live key to the table, which reflects them already.

For each table, `lumen.tombstone_sweeps` holds the next ledger to look for tombstones in, and a range of ledgers that
spans the lives of all the dropped keys.
"""

from collections.abc import Iterable
from contextlib import suppress

from psycopg import errors, sql
from psycopg.types.json import Jsonb

from lumen_etl.chain.ranges import FIRST_LEDGER
from lumen_etl.store.postgres.database import Connection, Lock, lock_holders, scalar
from lumen_etl.store.schema import segments
from lumen_etl.store.schema.ddl import key_digest, names, physical
from lumen_etl.store.schema.key_lifecycle import KeyLifecycle, Pattern
from lumen_etl.store.schema.tables import TableSpec

_ROWS_PER_STEP = 2_500

_NOTE_FIRST_ROWS = """
insert into lumen.first_rows as noted
select distinct on (digest) {name}, digest, ledger, is_creation
from (select {digest} as digest, ledger, position, {is_creation} as is_creation from {segment}
      where ledger < {floor} and ({key}) is not null) as history
order by digest, ledger, position
on conflict (table_name, key_digest) do update set (ledger, is_creation) = (excluded.ledger, excluded.is_creation)
where excluded.ledger < noted.ledger"""

# Drops the tombstones whose whole life is pruned. A key whose creation was not seen may be as old as the chain.
_DROP = """
with tombstones as (select ctid as row_id, contract_id, ledger, {digest} as digest from {table}
                    where ledger between {first} and {last} and {is_deleted}),
lives as materialized (
    select row_id, contract_id, digest, int4range(least(ledger, coalesce(
        (select noted.ledger from lumen.first_rows as noted
         where table_name = {name} and key_digest = digest and is_creation), {genesis})), ledger, '[]') as life
    from tombstones),
seen as (select * from lives where life <@ (select range_agg(ledgers) from lumen.pruned where table_name = {history}
                                            and lumen.covers(pruned.contract_id, lives.contract_id))),
dropped as (delete from {table} where ctid = any(array(select row_id from seen))),
forgotten as (delete from lumen.first_rows
              where table_name = {name} and key_digest = any(array(select digest from seen)))
update lumen.tombstone_sweeps
set next_ledger = {last} + 1,
    lives = range_merge(lives, (select coalesce(range_merge(range_agg(life)), 'empty') from seen))
where table_name = {name}"""

# A row passes if it is outside the pruned lives of dropped keys, is a tombstone, or is in the latest table already.
_IS_CURRENT = """
not ({alias}.ledger <@ {lives}::int4range and exists (
    select from lumen.pruned where table_name = {history} and ledgers @> {alias}.ledger
    and lumen.covers(pruned.contract_id, {alias}.contract_id)))
or {is_deleted} or exists (select from {table} as present where ({present}) = ({candidate}))"""


def note_first_rows(connection: Connection, spec: TableSpec, lifecycle: KeyLifecycle, segment: int, floor: int) -> None:
    """Notes each key's first row in a segment, and whether that row created the key.

    It also moves the table's sweep back to this segment. Call it under the segment's lock, before the ledgers below
    `floor` are pruned.
    """
    assert spec.latest_of
    # A full disk must not stop the pruning that frees it. A key without a note keeps its tombstone.
    with suppress(errors.DiskFull), connection.transaction():
        connection.execute(
            "delete from lumen.tombstone_sweeps where table_name = %s and key <> %s", [spec.name, list(spec.key)]
        )
        first = scalar(
            connection,
            "select min(first_ledger) from lumen.summaries where table_name = %s and segment = %s",
            [spec.latest_of, segment],
        )
        connection.execute(
            """insert into lumen.tombstone_sweeps as sweep values (%s, %s, %s) on conflict (table_name)
               do update set deleted_when = excluded.deleted_when, next_ledger = least(sweep.next_ledger, %s)""",
            [spec.name, list(spec.key), Jsonb([dict(pattern) for pattern in lifecycle.deleted_when]), first],
        )
        for name in segments.attached(connection, spec.latest_of, segment):
            is_creation = _matches(spec, lifecycle.created_when)
            connection.execute(
                _compose(_NOTE_FIRST_ROWS, spec, segment=physical(name), floor=floor, is_creation=is_creation)
            )


def drop_batch(connection: Connection, spec: TableSpec) -> bool:
    """Drops the tombstones that can go from the next few thousand rows. Returns False once nothing is left to do.

    Call it in a transaction that has called `latest.lock_rows`.
    """
    sweep = connection.execute(
        """select deleted_when, next_ledger,
                  least(retention_floor, (select min(lower(ledgers)) from lumen.coverage where table_name = %s))
           from lumen.tombstone_sweeps, lumen.progress where table_name = %s and key = %s""",
        [spec.latest_of, spec.name, list(spec.key)],
    ).fetchone()
    if sweep is None:
        return False
    deleted_when, first, floor = sweep
    # A snapshot that is loading relies on the tombstones to know which of its keys have been deleted since.
    if first >= floor or lock_holders(connection, Lock.SNAPSHOT):
        return False
    step_end = _compose("select ledger from {table} where ledger >= %s order by ledger offset %s limit 1", spec)
    last = min(scalar(connection, step_end, [first, _ROWS_PER_STEP]) or floor, floor - 1)
    is_deleted = _matches(spec, (pattern.items() for pattern in deleted_when))
    connection.execute(_compose(_DROP, spec, first=first, last=last, is_deleted=is_deleted, genesis=FIRST_LEDGER))
    return True


def not_dropped_condition(
    connection: Connection, spec: TableSpec, alias: str, *, after: int = 0
) -> sql.Composable | None:
    """Returns an SQL condition that is false for the append table's rows that would bring a dropped key back.

    It returns None if no dropped key lived beyond the ledger `after`. The row's table must have the name `alias`, and
    be the innermost table of the query.
    """
    query = """select deleted_when, lives::text from lumen.tombstone_sweeps
               where table_name = %s and key = %s and upper(lives) - 1 > %s"""
    if (sweep := connection.execute(query, [spec.name, list(spec.key), after]).fetchone()) is None:
        return None
    deleted_when, lives = sweep
    identity = (*spec.key, "ledger")
    return _compose(
        f"({_IS_CURRENT})",
        spec,
        alias=sql.Identifier(alias),
        lives=lives,
        is_deleted=_matches(spec, (pattern.items() for pattern in deleted_when)),
        present=sql.SQL(", ").join(sql.Identifier("present", name) for name in identity),
        candidate=sql.SQL(", ").join(sql.Identifier(alias, name) for name in identity),
    )


def _matches(spec: TableSpec, patterns: Iterable[Pattern]) -> sql.Composed:
    """Returns an SQL condition that is true for a row that matches any of the patterns.

    A pattern matches no row if it names a column that has since been removed.
    """
    columns = {column.name for column in spec.columns}
    conditions = [
        sql.SQL(" and ").join(sql.SQL("{}::text = {}").format(sql.Identifier(name), text) for name, text in pattern)
        for pattern in patterns
        if columns.issuperset(dict(pattern))
    ]
    return sql.SQL("({}) is true").format(sql.SQL(" or ").join([sql.SQL("false"), *conditions]))


def _compose(template: str, spec: TableSpec, **values: object) -> sql.Composed:
    """Fills in a template with `values` and the names that belong to a latest table. `{digest}` hashes a row's key."""
    return sql.SQL(template).format(
        name=spec.name,
        table=physical(spec.name),
        history=spec.latest_of,
        key=names(spec.key),
        digest=key_digest(spec),
        **values,
    )
