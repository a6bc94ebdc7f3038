"""The rows of plugins' tables. These routes follow from declarations, so a new table needs no restart."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from apiflask import APIBlueprint
from flask import Response, request

from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.parameters import Paging
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import page_reply, reply
from lumen_api.queries import tables
from lumen_api.reader import Reader
from lumen_etl.store.schema.tables import TableSpec


@dataclass(frozen=True)
class _Listing:
    path: str
    table: str
    summary: str
    parties: tuple[str, ...] = ()
    is_bare: bool = False
    """An array, unless `after` is given."""


_BARE = " A page if `after` is given, even empty."
_FIXED = [
    _Listing("/contracts/<contract_id>/transfers", "transfers", f"A token's movements.{_BARE}", is_bare=True),
    _Listing("/transfers", "transfers", f"Every token's movements.{_BARE}", is_bare=True),
    _Listing(
        "/accounts/<address>/transfers",
        "transfers",
        "A page of movements from or to an address.",
        ("from_addr", "to_addr"),
    ),
    _Listing("/contracts/<contract_id>/swaps", "swaps", "A page of a pool's swaps."),
    _Listing("/swaps", "swaps", "A page of every pool's swaps."),
    _Listing("/accounts/<address>/swaps", "swaps", "A page of the swaps that an address made.", ("sender",)),
    _Listing(
        "/contracts/<contract_id>/nfts",
        "nft_events",
        "A page of a collection's mints, transfers and burns.",
    ),
    _Listing(
        "/contracts/<contract_id>/liquidity",
        "liquidity_events",
        "A page of a pool's deposits and withdrawals.",
    ),
]


def fixed_routes(declared: Mapping[str, TableSpec]) -> APIBlueprint:
    """`declared` only fills in the OpenAPI document."""
    routes = APIBlueprint("tables", __name__)
    _add(routes, _FIXED, declared)

    @routes.get("/v1/tables")
    @routes.output(shapes.Tables)
    def list_tables() -> Response:
        """Every table, with its columns, version, coverage and gaps."""
        return reply({"tables": backend().db.read(tables.described)})

    @routes.get("/tables/<table>")
    @routes.get("/contracts/<contract_id>/<table>")
    @routes.input(Paging, "query", "paging")
    @routes.doc(hide=True)
    def any_table(table: str, paging: Paging, contract_id: str | None = None) -> Response:
        backend().db.read(Reader.table, table)
        return _answer(_Listing("", table, ""), paging, contract_id)

    return routes


def documented_routes(declared: Mapping[str, TableSpec]) -> APIBlueprint:
    """What `any_table` does for each table, spelled out for the OpenAPI document."""
    routes = APIBlueprint("every_table", __name__, tag="Every table")
    listings = [
        _Listing(f"{prefix}/{name}", name, spec.description.partition("\n")[0])
        for name, spec in declared.items()
        for prefix in ("/tables", "/contracts/<contract_id>")
    ]
    _add(routes, listings, declared)
    return routes


def _add(routes: APIBlueprint, listings: Iterable[_Listing], declared: Mapping[str, TableSpec]) -> None:
    for listing in listings:
        row = shapes.row_of(declared[listing.table]) if listing.table in declared else shapes.Placed

        @routes.get(listing.path, endpoint=listing.path)
        @routes.input(Paging, "query", "paging")
        @routes.output(shapes.array_or_page_of(row) if listing.is_bare else shapes.page_of(row))
        @routes.doc(summary=listing.summary, extensions={FILTERED_TABLE: listing.table})
        def view(paging: Paging, listing: _Listing = listing, **path: str) -> Response:
            return _answer(listing, paging, **path)


def _answer(listing: _Listing, paging: Paging, contract_id: str | None = None, address: str | None = None) -> Response:
    bare, party = listing.is_bare and "after" not in request.args, (listing.parties, address) if address else None
    found = backend().db.read(
        tables.rows, listing.table, contract_id, with_every_value(paging), party=party, may_stop_early=not bare
    )
    return page_reply(found, offset=paging.offset, bare=bare)
