"""State, storage entries, balances and tokens."""

from apiflask import APIBlueprint
from flask import Response

from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.query_strings import FILTERED_TABLE, with_every_value
from lumen_api.http.replies import page_reply, reply
from lumen_api.queries import storage

routes = APIBlueprint("storage", __name__)


@routes.get("/contracts/<contract_id>/state")
@routes.input(storage.StateFilters, "query", "filters")
@routes.output(shapes.State)
def state(contract_id: str, filters: storage.StateFilters) -> Response:
    """A contract's instance storage, at each ledger that changed it."""
    listing = backend().db.read(storage.state, contract_id, filters)
    return reply(listing.extra | {"versions": listing.rows}, extent=listing.extent)


@routes.get("/contracts/<contract_id>/data")
@routes.input(storage.ValuePaging, "query", "paging")
@routes.output(shapes.Data)
@routes.doc(extensions={FILTERED_TABLE: "contract_data_latest"})
def data(contract_id: str, paging: storage.ValuePaging) -> Response:
    """The value of each of a contract's storage keys."""
    listing = backend().db.read(storage.data, contract_id, with_every_value(paging))
    return reply(listing.page("keys"), extent=listing.extent)


@routes.get("/contracts/<contract_id>/data/<key_hash>")
@routes.input(storage.EntryFilters, "query", "filters")
@routes.output(shapes.Entry)
def entry(contract_id: str, key_hash: str, filters: storage.EntryFilters) -> Response:
    """One key's values. Its `ledger_key_hash` works too."""
    listing = backend().db.read(storage.entry, contract_id, key_hash, filters)
    return reply(listing.extra | {"versions": listing.rows}, extent=listing.extent)


@routes.get("/tokens/<contract_id>")
@routes.output(shapes.Token)
def token(contract_id: str) -> Response:
    """A token's name, symbol, decimals and verified asset."""
    return reply(backend().db.read(storage.token, contract_id))


@routes.get("/tokens/<contract_id>/balances")
@routes.get("/contracts/<contract_id>/balances")
@routes.get("/accounts/<address>/balances")
@routes.input(storage.ValuePaging, "query", "paging")
@routes.output(shapes.Balances)
@routes.doc(extensions={FILTERED_TABLE: "balances"})
def balances(paging: storage.ValuePaging, contract_id: str | None = None, address: str | None = None) -> Response:
    """A page of the balances that contract storage holds, of one token or of one holder."""
    return page_reply(backend().db.read(storage.balances, contract_id, address, with_every_value(paging)))
