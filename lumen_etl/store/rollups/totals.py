"""Merges some of a rollup's totals anew from its parts, to replace them or to check them.

The package's docstring defines the parts, the totals and the coarse totals.
"""

from dataclasses import dataclass

from psycopg import sql

from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.rollups import statements
from lumen_etl.store.schema.ddl import names, physical
from lumen_etl.store.schema.rollup_specs import BUCKET, GRAINS, Grain
from lumen_etl.store.schema.tables import TableSpec

# OFFSET 0 keeps the planner to one index lookup for each key, however little it knows of the tables.
_MATCHING = """(select found.* from ({wanted}) as wanted,
                lateral (select * from {table} as found where {condition} offset 0) as found) as matching"""


@dataclass(frozen=True)
class Totals:
    """The totals, or the coarse totals of one `grain`, that the rows of the subquery `keys` belong to."""

    spec: TableSpec
    keys: sql.Composable
    """A subquery in parentheses, with the columns of the rollup's key."""
    grain: Grain | None

    def merge_anew(self, connection: Connection) -> None:
        """Replaces these totals. Call it in a transaction that has the lock on the rollup's rows."""
        spec, merged = self.spec, sql.SQL("({}) as merged").format(self._merged)
        delete = sql.SQL("delete from {} where {} and ({}) in ({})")
        connection.execute(delete.format(self._table, self._is_of_grain, names(spec.key), self._wanted), prepare=False)
        insert = (
            statements.upsert_coarse(spec, merged, self.grain) if self.grain else statements.upsert_totals(spec, merged)
        )
        connection.execute(insert, prepare=False)

    def are_wrong(self, connection: Connection) -> bool:
        """Returns whether any of these totals differs from its merged parts, is missing, or has no parts."""
        same_key = [self._is_of_grain, *map(_is_wanted, self.spec.key)]
        query = sql.SQL(
            """with stored as (select {} from {}), merged as ({})
               select exists ((table stored except table merged) union all (table merged except table stored))"""
        ).format(statements.value_names(self.spec), self._matching(self._table, same_key), self._merged)
        return bool(scalar(connection, query))

    @property
    def _table(self) -> sql.Identifier:
        return physical(statements.coarse_name(self.spec) if self.grain else self.spec.name)

    @property
    def _is_of_grain(self) -> sql.Composable:
        return sql.SQL('"$grain" = {}').format(self.grain) if self.grain else sql.SQL("true")

    @property
    def _wanted(self) -> sql.Composed:
        """A query for the keys of these totals."""
        key: list[sql.Composable] = [sql.Identifier(name) for name in self.spec.key]
        if self.grain:
            key[self.spec.key.index(BUCKET.name)] = sql.SQL("{} as bucket").format(
                statements.truncated_bucket(self.grain)
            )
        return sql.SQL("select distinct {} from {} as keys").format(sql.SQL(", ").join(key), self.keys)

    @property
    def _merged(self) -> sql.Composed:
        """A query for what these totals should be."""
        conditions = list(map(_is_wanted, self.spec.key))
        if self.grain:
            in_bucket = "found.bucket >= wanted.bucket and found.bucket < wanted.bucket + make_interval(secs => {})"
            conditions[self.spec.key.index(BUCKET.name)] = sql.SQL(in_bucket).format(GRAINS[self.grain].total_seconds())
        parts = self._matching(physical(statements.parts_name(self.spec)), conditions)
        return statements.totals_query(self.spec, parts, self.grain)

    def _matching(self, table: sql.Identifier, conditions: list[sql.Composable]) -> sql.Composed:
        """Returns a FROM item for the table's rows, called `found`, that meet the conditions for a `wanted` key."""
        return sql.SQL(_MATCHING).format(wanted=self._wanted, table=table, condition=sql.SQL(" and ").join(conditions))


def _is_wanted(column: str) -> sql.Composable:
    return sql.SQL("found.{0} = wanted.{0}").format(sql.Identifier(column))
