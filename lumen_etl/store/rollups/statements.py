"""Builds the SQL that merges a rollup's parts and keeps its totals equal to them.

The package's docstring defines the parts, the totals and the coarse totals. The names of the columns that only we use
have a `$`, so that no plugin's column can have them.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from psycopg import sql

from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.rollup_specs import BUCKET, Grain, Measure, RollupSpec
from lumen_etl.store.schema.tables import TableSpec

SEGMENT = Column("$segment", ColumnKind.LEDGER)
IS_FROZEN = Column("$is_frozen", ColumnKind.BOOLEAN)
GRAIN = Column("$grain", ColumnKind.TEXT)

# Each of these gives a column's value for a group of rows. `{0}` is the column and `{1}` its rank.
_OF_GROUP = {
    "count": "sum({0})::int8",
    "sum": "sum({0})",
    "min": "min({0})",
    "max": "max({0})",
    "first": "(array_agg({0} order by {1}))[1]",
    "last": "(array_agg({0} order by {1} desc nulls last))[1]",
    "newest": "(array_agg({0} order by ledger desc, position desc))[1]",
}
# Each of these gives a column's value for the two rows of an upsert. A measure is null in parts that are older than it.
_ADDED = "coalesce(stored.{0} + excluded.{0}, stored.{0}, excluded.{0})"
_OF_PAIR = {
    "count": _ADDED,
    "sum": _ADDED,
    "min": "least(stored.{0}, excluded.{0})",
    "max": "greatest(stored.{0}, excluded.{0})",
    "first": "case when stored.{1} is null or excluded.{1} < stored.{1} then excluded.{0} else stored.{0} end",
    "last": "case when stored.{1} is null or excluded.{1} > stored.{1} then excluded.{0} else stored.{0} end",
    "newest": """case when (excluded.ledger, excluded.position) > (stored.ledger, stored.position)
                 then excluded.{0} else stored.{0} end""",
}


def definition_of(spec: TableSpec) -> RollupSpec:
    assert spec.rollup
    return spec.rollup


def parts_name(spec: TableSpec) -> str:
    return f"{spec.name}:parts"


def unmeasured_name(spec: TableSpec) -> str:
    """Returns the name under which `lumen.pruned` has the ledgers whose frozen parts lack a present measure."""
    return f"{spec.name}:unmeasured"


def coarse_name(spec: TableSpec) -> str:
    return f"{spec.name}:coarse"


def part_key(spec: TableSpec) -> list[str]:
    """Returns the columns that tell apart the live parts of one segment."""
    return list(dict.fromkeys([*spec.key, "contract_id"]))


def rank_columns(spec: TableSpec) -> list[Column]:
    """Returns the hidden columns that say where on the chain each first and last value is from."""
    return [Column(measure.rank, ColumnKind.AMOUNT) for measure in definition_of(spec).measures if measure.rank]


def value_columns(spec: TableSpec) -> list[Column]:
    """Returns the columns that the parts and both kinds of totals all have."""
    return [*spec.stored_columns, *rank_columns(spec)]


def value_names(spec: TableSpec) -> sql.Composed:
    return names(column.name for column in value_columns(spec))


def merged_columns(spec: TableSpec) -> dict[str, sql.Composed]:
    """Returns, by name, the SQL aggregate that merges each measure, rank and origin column of a group of rows."""
    return _merges(spec, _OF_GROUP)


def _merges(spec: TableSpec, templates: dict[str, str]) -> dict[str, sql.Composed]:
    """Returns, by name, the expression that merges each measure, rank and origin column, from a table of templates."""

    def merge(function: str, *columns: str) -> sql.Composed:
        return sql.SQL(templates[function]).format(*map(sql.Identifier, columns))

    def of_measure(measure: Measure) -> dict[str, sql.Composed]:
        if not measure.rank:
            return {measure.name: merge(measure.function, measure.name)}
        rank = merge("min" if measure.function == "first" else "max", measure.rank)
        return {measure.name: merge(measure.function, measure.name, measure.rank), measure.rank: rank}

    merges = {c.name: merge("max" if c.name.startswith("ledger") else "newest", c.name) for c in ORIGIN}
    for measure in definition_of(spec).measures:
        merges |= of_measure(measure)
    return merges


def truncated_bucket(unit: str) -> sql.Composed:
    """Returns the start of the UTC minute, hour, day, week, month or year that a row's bucket lies in."""
    return sql.SQL("date_trunc({}, bucket, 'UTC')").format(unit)


def totals_query(spec: TableSpec, rows: sql.Composable, grain: Grain | None = None) -> sql.Composed:
    """Returns a query that merges the FROM item `rows` into totals, or into the coarse totals of `grain`."""
    key: dict[str, sql.Composable] = {name: sql.Identifier(name) for name in spec.key}
    if grain:
        key[BUCKET.name] = truncated_bucket(grain)
    values = {**merged_columns(spec), **key}
    selected = (sql.SQL("{} as {}").format(values[c.name], sql.Identifier(c.name)) for c in value_columns(spec))
    return sql.SQL("select {} from {} group by {}").format(_joined(selected), rows, _joined(key.values()))


def upsert_parts(spec: TableSpec, rows: sql.Composable, *, are_frozen: bool = False) -> sql.Composed:
    """Returns a statement that adds the FROM item `rows` to the parts of the segment `%(segment)s`."""
    more = {SEGMENT.name: sql.SQL("%(segment)s::int4"), IS_FROZEN.name: sql.Literal(are_frozen)}
    return _upsert(spec, parts_name(spec), [*part_key(spec), *more], rows, more)


def _upsert(
    spec: TableSpec, table: str, key: Sequence[str], rows: sql.Composable, more: dict[str, sql.Composable]
) -> sql.Composed:
    """Returns a statement that merges the FROM item `rows` into a table. `more` has its other columns' values."""
    merges = {name: merge for name, merge in _merges(spec, _OF_PAIR).items() if name not in key}
    return sql.SQL(
        """insert into {table} as stored ({columns}, {more}) select {columns}, {values} from {rows}
           on conflict ({key}) do update set ({changed}) = ({merged})"""
    ).format(
        table=physical(table),
        columns=value_names(spec),
        more=names(more),
        values=_joined(more.values()),
        rows=rows,
        key=names(key),
        changed=names(merges),
        merged=_joined(merges.values()),
    )


def upsert_totals(spec: TableSpec, rows: sql.Composable) -> sql.Composed:
    """Returns a statement that adds the FROM item `rows`, which has each key once, to the totals."""
    return _upsert(spec, spec.name, spec.key, rows, {"digest": sql.Literal(0)})


def upsert_coarse(spec: TableSpec, rows: sql.Composable, grain: Grain) -> sql.Composed:
    """Returns a statement that adds the FROM item `rows`, which has each key once, to one grain's coarse totals."""
    return _upsert(spec, coarse_name(spec), [GRAIN.name, *spec.key], rows, {GRAIN.name: sql.Literal(grain)})


@lru_cache(maxsize=256)
def add_parts(spec: TableSpec, rows: str, *, has_unique_keys: bool = False) -> str:
    """Returns one statement that adds live parts to the segment `%(segment)s`, and to both kinds of totals.

    `rows` is a FROM item. `has_unique_keys` promises that no two of its rows differ only by their contracts.
    """
    finer = sql.Identifier("new")
    steps = {"new": sql.SQL("select {} from {}").format(value_names(spec), sql.SQL(rows))}
    steps["parts"] = upsert_parts(spec, finer)
    if not (has_unique_keys or "contract_id" in spec.key):
        steps["totals"], finer = totals_query(spec, finer), sql.Identifier("totals")
    last = upsert_totals(spec, finer)
    for grain in definition_of(spec).coarser_grains:
        steps[grain], finer = totals_query(spec, finer, grain), sql.Identifier(grain)
        steps[f"by_{grain}"] = upsert_coarse(spec, finer, grain)
    named = (sql.SQL("{} as ({})").format(sql.Identifier(name), step) for name, step in steps.items())
    return sql.SQL("with {} {}").format(_joined(named), last).as_string()


@lru_cache(maxsize=256)
def sent_parts(spec: TableSpec) -> str:
    """Returns a FROM item for the parts in the parameter `%(parts)s`, which `aggregation.as_json` gives."""
    columns = (
        sql.SQL("{} " + c.traits.sql_type + ' collate "C"' * (c.traits.sql_type == "text")).format(
            sql.Identifier(c.name)
        )
        for c in value_columns(spec)
    )
    return sql.SQL("json_to_recordset(%(parts)s::json) as sent ({})").format(_joined(columns)).as_string()


def _joined(items: Iterable[sql.Composable]) -> sql.Composed:
    return sql.SQL(", ").join(items)
