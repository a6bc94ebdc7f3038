"""Serves the list of tables, and a page of any table's rows with the filters that the API has for it."""

from urllib.parse import urlencode

from flask import g, redirect, request
from werkzeug.wrappers import Response as Redirect

from lumen_api.backend import backend
from lumen_api.explorer.blueprint import link, render_page, routes
from lumen_api.explorer.charts import coverage_bar
from lumen_api.filters import fields_of
from lumen_api.filters.fields import Operator
from lumen_api.http.errors import to_api_error
from lumen_api.http.parameters import Paging
from lumen_api.http.query_strings import with_every_value
from lumen_api.http.replies import Row, plain
from lumen_api.queries import tables
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.chain.addresses import is_contract
from lumen_etl.store.read.key_paging import BY_LEDGER, sortable_columns
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import TableSpec

_PAGE_ROWS = 25
_NOT_FILTERS = ("after", "sort", "order", "limit", "offset")
_OPERATOR_WORDS = {Operator.EQUALS: "is", Operator.AT_LEAST: "is at least", Operator.AT_MOST: "is at most"}


@routes.get("/explorer/tables")
def table_list() -> str:
    def load(reader: Reader) -> list[Row]:
        described = sorted(tables.describe_tables(reader), key=lambda table: table["name"])
        return [table | {"bar": coverage_bar(reader, reader.table(table["name"]))} for table in described]

    return render_page("tables", tables=backend().db.read(load))


@routes.get("/explorer/tables/<name>")
def table(name: str) -> str | Redirect:
    """Renders a page of a table. Its query is that of `/tables/{name}`, and its form redirects to add to that."""
    spec = backend().db.read(Reader.table, name)
    if (added := request.args.get("_filter")) is not None:
        values = [*request.args.getlist(added), request.args.get("_value", "").strip()]
        takes_several = added in fields_of(spec) and fields_of(spec)[added].operator.takes_several
        kept = list(filter(None, dict.fromkeys(values if takes_several else values[-1:])))
        return redirect(link({"_filter": None, "_value": None, added: kept}))
    g.filters = [parameter for parameter in request.args if parameter not in _NOT_FILTERS]
    try:
        variables = backend().db.read(_load_rows, spec)
    except Exception as error:
        variables = {"problem": to_api_error(error)}
    return render_page(
        "table",
        spec=spec,
        filters=_filter_labels(spec),
        api_query=urlencode(list(request.args.items(multi=True))),
        **variables,
    )


def _filter_labels(spec: TableSpec) -> dict[str, str]:
    """Returns a phrase such as "amount is at least" for each of the table's filters, by name."""
    return {
        name: f"{column.name if operator in _OPERATOR_WORDS else name} {_OPERATOR_WORDS.get(operator, 'is')}"
        for name, (operator, column) in sorted(fields_of(spec).items(), key=lambda item: item[1].column.name)
    }


def _load_rows(reader: Reader, spec: TableSpec) -> Row:
    paging = with_every_value(Paging.model_validate({"limit": _PAGE_ROWS} | request.args.to_dict()))
    listing = tables.rows(reader, spec.name, None, paging)
    rows = plain(listing.rows)
    columns = _shown_columns(spec, has_contracts=any(row.get("contract_id") for row in rows))
    addresses = {row[column.name] for row in rows for column in columns if column.kind == ColumnKind.ADDRESS}
    is_of_one_contract = len(request.args.getlist("contract_id")) == 1
    sortable = sortable_columns(spec, of_one_contract=is_of_one_contract) if spec.latest_of else ()
    return {
        "listing": listing,
        "rows": rows,
        "columns": columns,
        "sortable": [BY_LEDGER, *sortable],
        "tokens": describe_tokens(reader, [address for address in addresses if address and is_contract(address)]),
    }


def _shown_columns(spec: TableSpec, *, has_contracts: bool) -> list[Column]:
    """Returns the columns to show after a row's time. Raw XDR is left out, since a decoded column has the same."""
    has_decoded = any(column.kind == ColumnKind.DECODED for column in spec.columns)
    hidden = (ColumnKind.BYTES, ColumnKind.BYTES_LIST) if has_decoded else ()
    contract = Column("contract_id", ColumnKind.ADDRESS, "The contract that the row belongs to.")
    return [contract] * has_contracts + [*(column for column in spec.declared_columns if column.kind not in hidden)]
