"""Defines the routes of contracts' interfaces (their specs), of the clients generated from them, and of calls."""

from apiflask import APIBlueprint
from flask import Response, request

from lumen_api.access.guard import needs
from lumen_api.backend import backend
from lumen_api.http import shapes
from lumen_api.http.parameters import Call
from lumen_api.http.replies import reply
from lumen_api.queries import calls, interfaces

routes = APIBlueprint("interfaces", __name__)


def _with_etag(response: Response) -> Response:
    """Adds an ETag, and turns the response into a 304 if the caller has this version already."""
    response.add_etag(weak=True)
    response.make_conditional(request)
    return response


@routes.get("/contracts/<contract_id>/interface")
@routes.input(interfaces.VersionChoice, "query", "choice")
@routes.output(shapes.Interface)
def interface(contract_id: str, choice: interfaces.VersionChoice) -> Response:
    """A contract's functions, events and types."""
    return _with_etag(reply(interfaces.interface(backend(), contract_id, choice)))


@routes.get("/contracts/<contract_id>/interface/history")
@routes.input(interfaces.HistoryPaging, "query", "paging")
@routes.output(shapes.History)
def history(contract_id: str, paging: interfaces.HistoryPaging) -> Response:
    """Each WASM that a contract has had, with what changed."""
    listing = interfaces.history(backend(), contract_id, paging)
    return _with_etag(reply(listing.page("versions"), coverage=listing.coverage))


@routes.get("/contracts/<contract_id>/interface/diff")
@routes.input(interfaces.DiffChoice, "query", "choice")
@routes.output(shapes.Difference)
def difference(contract_id: str, choice: interfaces.DiffChoice) -> Response:
    """What changed between two versions: by default, in the newest."""
    return reply(interfaces.difference(backend(), contract_id, choice))


@routes.post("/contracts/<contract_id>/refresh")
@needs("rpc")
@routes.output(shapes.Interface)
def refresh(contract_id: str) -> Response:
    """Reads a contract from the chain again, and records any new version."""
    return reply(interfaces.refresh(backend(), contract_id))


@routes.get("/contracts/<contract_id>/functions")
@routes.output(shapes.Functions)
def functions(contract_id: str) -> Response:
    """The functions that can be called."""
    return reply(interfaces.functions(backend(), contract_id))


@routes.get("/contracts/<contract_id>/sdk")
@routes.input(interfaces.SdkChoice, "query", "choice")
@routes.output(shapes.Text, content_type="text/plain")
def sdk(contract_id: str, choice: interfaces.SdkChoice) -> Response:
    """A TypeScript client for a contract."""
    name = contract_id if choice.version is None else f"{contract_id}.v{choice.version}"
    source = interfaces.client_source(backend(), contract_id, choice)
    return Response(source, mimetype="text/plain", headers={"Content-Disposition": f'inline; filename="{name}.ts"'})


@routes.post("/contracts/<contract_id>/call")
@needs("rpc")
@routes.input(Call, "json", "body")
@routes.output(shapes.CallResult)
def call(contract_id: str, body: Call) -> Response:
    """A function's result, by simulation."""
    return reply(calls.call(backend(), contract_id, body))


@routes.post("/contracts/<contract_id>/simulate")
@needs("rpc")
@routes.input(Call, "json", "body")
@routes.output(shapes.Simulation)
def simulate(contract_id: str, body: Call) -> Response:
    """A function's result, with the events, storage changes and table rows that it would make."""
    return reply(calls.simulate(backend(), contract_id, body))
