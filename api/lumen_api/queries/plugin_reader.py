"""Gives plugins' handlers their view of the database."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Concatenate, ParamSpec, TypeVar

from lumen_api.database_access import DatabaseAccess
from lumen_api.queries import tables
from lumen_api.queries.completeness import totals_coverage
from lumen_api.queries.counted_ledgers import stored_tables_of
from lumen_api.queries.history import KeyHistory
from lumen_api.queries.lookups import Lookups, check_parameters, describe_tokens, is_asset
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Span
from lumen_etl.plugin.api import (
    BadRequestError,
    History,
    KeyRules,
    ListCoverage,
    Listing,
    Paging,
    Party,
    Row,
    TableReader,
)
from lumen_etl.store.coverage import headers
from lumen_etl.store.read.totals import TotalsQuery
from lumen_etl.store.schema.rollup_specs import Period
from lumen_etl.store.schema.view_specs import ViewSpec

T = TypeVar("T")
P = ParamSpec("P")


class PluginReader(Lookups):
    """Implements `lumen_etl.plugin.api.TableReader`, which documents each method."""

    def page(self, table: str, paging: Paging, *, contract: str | None = None, party: Party | None = None) -> Listing:
        return tables.rows(self._reader, table, contract, paging, party=party)

    def history(self, table: str, rules: KeyRules) -> History:
        if not (spec := self._reader.table(table)).latest_of or spec.rollup or isinstance(spec, ViewSpec):
            raise BadRequestError(f"{table} is not a latest table, so it has no values as of a ledger")
        return KeyHistory(self._reader, spec, self._reader.table(spec.latest_of), rules)

    def totals(
        self,
        table: str,
        *,
        by: Sequence[str] = (),
        every: Period | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        largest: str | None = None,
        limit: int = 1_000,
        **equal: Any,
    ) -> list[Row]:
        if (spec := self._reader.tables().get(table)) is None:
            return []
        check_parameters(equal.values())
        query = TotalsQuery(spec, [by] if isinstance(by, str) else by, every, since, until, equal)
        return query.fetch(self._reader.connection, largest=largest, limit=limit)

    def coverage(
        self, table: str, contract: str | None = None, *, since: datetime | None = None, until: datetime | None = None
    ) -> ListCoverage:
        spec = self._reader.tables().get(table)
        if spec and any(stored.rollup for stored in stored_tables_of(self._reader, spec)):
            return totals_coverage(self._reader, spec, contract, since, until)
        first, last = headers.ledgers_between(self._reader.connection, since, until)
        span = Span(first or FIRST_LEDGER, LAST_LEDGER if last is None else last)
        return self._reader.list_coverage(table, contract, span, bounded_below=since is not None)

    def tokens(self, contracts: Iterable[str | None]) -> dict[str, Row]:
        return describe_tokens(self._reader, contracts)

    def is_asset(self, contract: str) -> bool:
        return is_asset(self._reader, contract)


def run_handler(
    db: DatabaseAccess, handler: Callable[Concatenate[TableReader, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Returns `handler(reader, ...)`. As with any read, the handler is run again if it meets a lock."""
    return db.read(lambda reader: handler(PluginReader(reader), *args, **kwargs))
