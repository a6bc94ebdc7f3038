"""Checks a database's rollups against plain SQL over their tables, sharing no code with what keeps them."""

from lumen_etl.store.postgres.database import connect
from lumen_etl.store.schema.declarations import declared_tables

# What the built-in rollups that have a function count, written again in SQL.
PREPARED = {
    "_event_counts": """(select ledger, position, ledger_closed_at, contract_id, tx_hash,
                                left(coalesce(event_name, ''), 64) as event_name from lumen_rows.events)""",
    "call_stats": """(select calls.*, case when depth = 0 then fee_charged end as fee
                      from lumen_rows.calls left join lumen_rows.transactions using (tx_hash))""",
}
AGGREGATES = {
    "count": "count(*) filter (where {where})",
    "sum": "coalesce(sum({of}) filter (where {where}), 0)",
    "min": "min({of}) filter (where {where})",
    "max": "max({of}) filter (where {where})",
    "first": "(array_agg({of} order by ledger, position) filter (where {where} and {of} is not null))[1]",
    "last": "(array_agg({of} order by ledger desc, position desc) filter (where {where} and {of} is not null))[1]",
}


def _condition(where):
    tests = (f"""\"{name}" in ({", ".join(f"'{value}'" for value in values)})""" for name, values in where)
    return " and ".join(["true", *tests])


def _expected(spec, rows, grain):
    rollup = spec.rollup
    key = [f'"{name}"' for name in rollup.by] + ([f"date_trunc('{grain}', ledger_closed_at, 'UTC')"] if grain else [])
    measures = [AGGREGATES[m.function].format(of=f'"{m.of}"', where=_condition(m.where)) for m in rollup.measures]
    newest = [
        "max(ledger)",
        *(AGGREGATES["last"].format(of=name, where="true") for name in ("position", "contract_id")),
    ]
    return f"""select {", ".join(key + measures + newest)} from {rows} as counted
               where {_condition(rollup.where)} and ({", ".join(key)}) is not null group by {", ".join(key)}"""


def miscounted_rollups(url):
    """Returns the rows on which each rollup and SQL disagree, by its name and grain. Nothing may have been pruned.

    A rollup whose function adds columns is checked only if PREPARED has it.
    """
    wrong = {}
    with connect(url) as connection:
        declared = declared_tables(connection)
        for spec in (spec for spec in declared.values() if spec.rollup):
            needed = {*spec.rollup.by, *(measure.of for measure in spec.rollup.measures if measure.of)}
            if spec.name not in PREPARED and needed - {c.name for c in declared[spec.latest_of].stored_columns}:
                continue
            rows = PREPARED.get(spec.name, f'lumen_rows."{spec.latest_of}"')
            names = [
                *spec.rollup.by,
                *(["bucket"] if spec.rollup.every else []),
                *(measure.name for measure in spec.rollup.measures),
                "ledger",
                "position",
                "contract_id",
            ]
            tables = {spec.rollup.every: f'"{spec.name}"'}
            tables |= {g: f""""{spec.name}:coarse" where "$grain" = '{g}'""" for g in spec.rollup.coarser_grains}
            for grain, table in tables.items():
                found = connection.execute(
                    f"""with stored as (select {", ".join(f'"{name}"' for name in names)} from lumen_rows.{table}),
                             expected as ({_expected(spec, rows, grain)})
                        select 'extra', * from (table stored except table expected) as extra
                        union all select 'missing', * from (table expected except table stored) as missing"""
                ).fetchall()
                if found:
                    wrong[spec.name, grain] = found
    return wrong
