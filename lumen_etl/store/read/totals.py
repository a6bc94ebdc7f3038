"""Reads a rollup by fewer key columns or by longer periods than its own, merging its rows in PostgreSQL.

A rollup has a row for each key and time bucket. Its *coarse totals* have the same by hour and by day, and a query reads
the longest buckets that fit its periods and bounds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from psycopg import sql
from psycopg.rows import dict_row

from lumen_etl.errors import ArgumentError
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.rollups import statements
from lumen_etl.store.schema.ddl import physical
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.rollup_specs import BUCKET, GRAINS, Grain, Period
from lumen_etl.store.schema.tables import TableSpec

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CALENDAR_UNITS = ("week", "month", "year")


@dataclass(frozen=True)
class TotalsQuery:
    """A request for a rollup's measures. `lumen_etl.plugin.api.TableReader.totals` explains the fields."""

    spec: TableSpec
    by: Sequence[str]
    every: Period | None
    since: datetime | None
    until: datetime | None
    equal: Mapping[str, Any]

    def fetch(
        self, connection: Connection, *, largest: str | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """Returns the merged rows, with amounts as text. Raises ArgumentError for an unsuitable request."""
        self._check(largest)
        spec, merged = self.spec, statements.merged_columns(self.spec)
        groups: dict[str, sql.Composable] = {name: sql.Identifier(name) for name in self.by}
        if self.every:
            groups[BUCKET.name] = self._start_of(sql.Identifier(BUCKET.name))
        amounts = {column.name for column in spec.columns if column.kind == ColumnKind.AMOUNT}
        values = dict(groups)
        for name in (*(measure.name for measure in statements.definition_of(spec).measures), "ledger", "position"):
            values[name] = sql.SQL("({})::text" if name in amounts else "{}").format(merged[name])
        order: list[sql.Composable] = [sql.SQL("{} desc nulls last").format(merged[largest])] if largest else []
        order += [sql.SQL("{} desc").format(groups[BUCKET.name])] if self.every else []
        order += [groups[name] for name in self.by]
        table, conditions = self._selection()
        query = sql.SQL("select {} from {} where {} group by {} having count(*) > 0 order by {} limit {}").format(
            sql.SQL(", ").join(sql.SQL("{} as {}").format(value, sql.Identifier(n)) for n, value in values.items()),
            physical(table),
            sql.SQL(" and ").join([sql.SQL("true"), *conditions]),
            sql.SQL(", ").join(list(groups.values()) or [sql.SQL("()")]),
            sql.SQL(", ").join(order or [sql.SQL("1")]),
            limit,
        )
        return connection.cursor(row_factory=dict_row).execute(query, prepare=False).fetchall()

    def _check(self, largest: str | None) -> None:
        name = self.spec.name
        if not (definition := self.spec.rollup):
            raise ArgumentError(f"{name} is not a rollup")
        if unknown := {*self.by, *self.equal} - set(definition.by):
            raise ArgumentError(f"{name} is not kept by {min(unknown)}; it is kept by {', '.join(definition.by)}")
        if largest not in (None, *(measure.name for measure in definition.measures)):
            raise ArgumentError(f"{name} has no measure {largest}")
        if not definition.every and (self.every or self.since or self.until):
            raise ArgumentError(f"{name} has totals of all time, and cannot be read by time")
        if definition.every and not self._fits(definition.every):
            raise ArgumentError(f"{name} is kept by {definition.every}, and cannot be read by {self.every}")

    def _fits(self, grain: Grain) -> bool:
        """Returns whether every period that is asked for consists of whole buckets of this length."""
        length = GRAINS[grain]
        if isinstance(self.every, timedelta):
            return self.every >= length and not self.every % length
        if self.every:
            return self.every in _CALENDAR_UNITS or any(self.every == g and GRAINS[g] >= length for g in GRAINS)
        own = GRAINS[statements.definition_of(self.spec).every or grain]
        starts_bucket = not self.since or _since_epoch(self.since) % length < own
        return starts_bucket and (not self.until or _since_epoch(self.until) % length >= length - own)

    def _selection(self) -> tuple[str, list[sql.Composable]]:
        """Returns the name of the table to read, and the conditions on its rows."""
        definition = statements.definition_of(self.spec)
        table, grain = self.spec.name, definition.every
        conditions: list[sql.Composable] = []
        if coarser := [each for each in definition.coarser_grains if self._fits(each)]:
            table, grain = statements.coarse_name(self.spec), coarser[-1]
            conditions.append(sql.SQL('"$grain" = {}').format(grain))
        for name, value in self.equal.items():
            comparison = "{} = any({})" if isinstance(value, list) else "{} = {}"
            conditions.append(sql.SQL(comparison).format(sql.Identifier(name), value))
        if self.since:
            conditions.append(sql.SQL("bucket >= {}").format(self._start_of(_literal(self.since))))
        if self.until:
            period = self.every or definition.every
            length = period if isinstance(period, timedelta) else f"1 {period}"
            end = sql.SQL("bucket < (({}) at time zone 'UTC' + {}::interval) at time zone 'UTC'")
            conditions.append(end.format(self._start_of(_literal(self.until)), length))
        return table, conditions

    def _start_of(self, moment: sql.Composable) -> sql.Composed:
        """Returns the start of the period, or else of the rollup's own bucket, that a moment lies in."""
        period = self.every or statements.definition_of(self.spec).every
        if isinstance(period, timedelta):
            return sql.SQL("date_bin({}, {}, {})").format(period, moment, _EPOCH)
        return sql.SQL("date_trunc({}, {}, 'UTC')").format(period, moment)


def _since_epoch(moment: datetime) -> timedelta:
    """Returns the time since 1970. A moment without a time zone is in UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH


def _literal(moment: datetime) -> sql.Literal:
    return sql.Literal(moment.replace(tzinfo=moment.tzinfo or UTC))
