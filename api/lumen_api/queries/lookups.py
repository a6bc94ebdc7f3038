"""Looks rows up for plugins, and asks plugins what they know of tokens and of contracts' creation."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from lumen_api.queries.snapshots import TableSnapshots
from lumen_api.reader import Reader
from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges
from lumen_etl.contracts.timeline import ASSET, is_wasm
from lumen_etl.plugin.api import BadRequestError, Creation, CreationSource, FetchedInstance, Row, TokenSource, plain
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.interfaces import specs
from lumen_etl.store.postgres.database import scalar
from lumen_etl.store.read.paging import is_storable
from lumen_etl.store.schema.contract_totals import ContractTotal, read_total
from lumen_etl.store.schema.ddl import column_value
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.views import search_views_first
from lumen_etl.store.snapshots.superseded import NO_CONTRACT

# The API's own statements are each written for one index, so its connections have these plans turned off.
ALLOW_EVERY_PLAN = "set local enable_seqscan = on; set local enable_bitmapscan = on"
_TOKEN_DEFAULTS: Row = {"name": "", "symbol": "", "decimals": None, "asset": None}


class Lookups:
    """Implements `lumen_etl.plugin.api.RowFinder`, which documents each method, on one request's reader."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def has_table(self, table: str) -> bool:
        return table in self._reader.tables()

    def has_detail_table(self, table: str) -> bool:
        return self._reader.has_detail_table(table)

    def find(self, table: str, columns: Sequence[str], **equal: Any) -> list[Row]:
        """Returns these columns of the rows that equal the given values. A list matches any of its values."""
        if not equal:
            raise TypeError("find needs the value of at least one column; use page to list a table")
        if (spec := self._reader.tables().get(table)) is None:
            return []
        check_parameters(equal.values())
        conditions = tuple((column, isinstance(value, list)) for column, value in equal.items())
        # A page can make a lookup for each of its rows, and composing the statement takes longer than running it.
        key = "find", table, tuple(columns), conditions
        statement = self._reader.cached(key, lambda: _find_statement(spec, columns, conditions))
        found = self._reader.connection.execute(statement, list(equal.values()))
        return [dict(zip(columns, row, strict=True)) for row in found.fetchall()]

    def query(self, statement: str, *parameters: Any) -> list[Row]:
        check_parameters(parameters)
        connection = self._reader.connection
        with connection.transaction():
            connection.execute(ALLOW_EVERY_PLAN)
            search_views_first(connection)
            cursor = connection.cursor(row_factory=dict_row)
            cursor.adapters.register_loader("numeric", TextLoader)
            rows: list[Row] = plain(cursor.execute(statement, parameters or None).fetchall())
        return rows

    def contract_total(self, table: str, contract: str) -> ContractTotal | None:
        spec = self._reader.tables().get(table)
        return read_total(self._reader.connection, spec, contract) if spec and spec.total_of else None

    def first_ledger(self, table: str, contract: str) -> int | None:
        statement = """select first_ledger from lumen.summaries where table_name = %s and contract_id = %s
                       order by segment limit 1"""
        ledger: int | None = scalar(self._reader.connection, statement, [table, contract])
        return ledger

    def holds(self, table: str, contract: str, ledger: int) -> bool:
        spec = self._reader.tables().get(table)
        return spec is not None and self._reader.covered(spec, contract).span_of(ledger) is not None

    def indexed_ledgers(self, table: str, contract: str | None) -> Ranges:
        if (spec := self._reader.tables().get(table)) is None:
            return Ranges()
        checkpoint = TableSnapshots(self._reader, spec).checkpoint(contract or NO_CONTRACT)
        in_snapshot = Ranges([(FIRST_LEDGER, checkpoint)] if checkpoint else [])
        if contract:
            return in_snapshot | self._reader.watched(spec, contract)
        stored = self._reader.status(spec).coverage.stored_for_any
        return in_snapshot | self._reader.watched(spec, EVERY_CONTRACT) | stored

    def newest_ledger(self, table: str) -> int | None:
        if (spec := self._reader.tables().get(table)) is None:
            return None
        ledgers = [span.last for span in self._reader.status(spec).coverage.stored_for_any]
        return max([*ledgers, *TableSnapshots(self._reader, spec).checkpoints()], default=None)

    def without_optional_inputs(self, table: str, contract: str | None) -> Ranges:
        spec = self._reader.tables().get(table)
        return self._reader.without_optional_inputs(spec, contract) if spec else Ranges()

    def wasm_hash(self, contract: str) -> str | None:
        periods = self._reader.timeline(contract)
        return periods[-1].executable if periods and is_wasm(periods[-1].executable) else None

    def table_settings(self, table: str) -> Mapping[str, str]:
        spec = self._reader.tables().get(table)
        return dict(spec.settings) if spec else {}

    def fetched_instances(self, contracts: Collection[str]) -> Mapping[str, FetchedInstance]:
        return specs.read_instances(self._reader.connection, contracts)


def _find_statement(spec: TableSpec, columns: Sequence[str], conditions: Sequence[tuple[str, bool]]) -> str:
    """Returns the SQL of `find`. Each condition is a column, and whether it is compared with a list of values."""
    amounts = {column.name for column in spec.columns if column.kind == ColumnKind.AMOUNT}
    selected = [sql.SQL("{}::text" if name in amounts else "{}").format(column_value(spec, name)) for name in columns]
    tests = [
        sql.SQL("{} = any(%s)" if is_list else "{} = %s").format(column_value(spec, name))
        for name, is_list in conditions
    ]
    parts = sql.SQL(", ").join(selected), sql.Identifier("lumen_rows", spec.name), sql.SQL(" and ").join(tests)
    return sql.SQL("select {} from {} where {}").format(*parts).as_string()


def check_parameters(parameters: Iterable[Any]) -> None:
    """Raises BadRequestError for text that PostgreSQL would refuse, since it may be the caller's."""
    for parameter in parameters:
        values = parameter if isinstance(parameter, list) else [parameter]
        if not all(is_storable(value) for value in values if isinstance(value, str)):
            raise BadRequestError("a parameter holds a NUL or is not valid text")


def describe_tokens(reader: Reader, contracts: Iterable[str | None]) -> dict[str, Row]:
    """Returns the name, symbol, decimals and asset of each contract that a plugin knows as a token.

    If several plugins know a contract, the first one's answer counts.
    """
    asked = {contract for contract in contracts if contract}
    found: dict[str, Row] = {}
    for source in reader.extensions.of_kind(TokenSource):
        if unknown := asked - found.keys():
            found |= {
                contract: _TOKEN_DEFAULTS | _without_nulls(row)
                for contract, row in source.find(Lookups(reader), unknown).items()
            }
    return found


def _without_nulls(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}


def is_asset(reader: Reader, contract: str) -> bool:
    """Returns whether a contract is a Stellar Asset Contract, by its code, its address or what plugins know of it."""

    def decide() -> bool:
        if periods := reader.timeline(contract):
            return periods[-1].executable == ASSET
        network = reader.database.network
        if network and contract == network.asset_contract("native"):
            return True
        return describe_tokens(reader, [contract]).get(contract, {}).get("asset") is not None

    return reader.cached(("is asset", contract), decide)


def find_creation(reader: Reader, contract: str) -> Creation | None:
    """Returns when the contract was created, or None if no plugin knows."""

    def ask_plugins() -> Creation | None:
        answers = (source.find(Lookups(reader), contract) for source in reader.extensions.of_kind(CreationSource))
        return next(filter(None, answers), None)

    return reader.cached(("creation", contract), ask_plugins)
