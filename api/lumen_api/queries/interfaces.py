"""Contracts' interfaces and their history. What is not known yet is fetched, if there is an RPC server."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from lumen_api.backend import Backend
from lumen_api.http.errors import (
    ApiError,
    BadGatewayError,
    BadRequestError,
    NoSpecError,
    NotFoundError,
    SpecUnavailableError,
)
from lumen_api.http.parameters import Limit, Parameters
from lumen_api.http.replies import Listing, Row
from lumen_api.queries.lookups import describe_tokens
from lumen_api.reader import Reader
from lumen_etl.contracts import diff, timeline, typescript
from lumen_etl.contracts.spec import Interface, shown_fields
from lumen_etl.errors import ChainError, SourceError
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.interfaces.contract_versions import ContractVersion
from lumen_etl.store.interfaces.specs import StoredSpec
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import EVENTS

if TYPE_CHECKING:
    from lumen_etl.pipeline.interfaces.fetcher import InterfaceFetcher

_IS_ASSET = "this is a Stellar Asset Contract, which has no interface on the chain"
_WRITES = re.compile(
    "set_|init|mint|burn|transfer|approve|withdraw|deposit|pause|unpause|upgrade|admin_|remove_|add_|create_|delete_"
    "|update_|cancel|claim|deploy|revoke|grant|lock|unlock"
)


class VersionChoice(Parameters):
    version: int | None = None


class SdkChoice(VersionChoice):
    lang: Literal["ts", "typescript"] = "ts"


class HistoryPaging(Parameters):
    limit: Limit = 50
    after: Annotated[str, Field(pattern=r"^(version:[0-9]{1,9})?$")] = ""


class DiffChoice(Parameters):
    first: int | None = Field(None, alias="from")
    second: int | None = Field(None, alias="to")


@dataclass(frozen=True)
class Described:
    version: ContractVersion
    spec: StoredSpec
    interface: Interface


def _versions(reader: Reader, contract: str) -> list[ContractVersion] | None:
    """None for a Stellar Asset Contract, and empty while the present code is not known."""
    present = next((stretch.executable for stretch in reader.timeline(contract)[::-1]), timeline.UNKNOWN)
    if timeline.is_wasm(present):
        return reader.cached(("versions", contract), lambda: contract_versions.versions(reader.connection, contract))
    is_asset = present == timeline.ASSET or describe_tokens(reader, [contract]).get(contract, {}).get("asset")
    return None if is_asset else []


def versions(backend: Backend, contract: str, *, for_assets: type[ApiError] = NotFoundError) -> list[ContractVersion]:
    if (found := backend.db.read(_versions, contract)) == []:
        with _if_possible():
            _read_instance(backend, contract)
        found = backend.db.read(_versions, contract)
    if found is None:
        raise for_assets(_IS_ASSET)
    if not found:
        raise _not_yet(backend)
    return found


@contextmanager
def _if_possible() -> Iterator[None]:
    """A fetch that could not be made leaves things as they were."""
    try:
        yield
    except NotFoundError:
        raise
    except ApiError:
        return


def _not_yet(backend: Backend) -> SpecUnavailableError:
    remedy = "try again later" if backend.settings.rpc_url else "that needs RPC_URL, or the ledger of its upload"
    return SpecUnavailableError(f"the interface has not been fetched yet; {remedy}")


@contextmanager
def _learning(backend: Backend) -> Iterator[tuple["InterfaceFetcher", Connection]]:
    with backend.rpc.client() as rpc, backend.db.identify().connect() as connection:
        from lumen_etl.pipeline.interfaces.fetcher import (
            InterfaceFetcher,  # It brings Numba, which most workers never need.
        )

        try:
            yield InterfaceFetcher(backend.settings, backend.db.identify(), backend.catalog, rpc), connection
        except (SourceError, ChainError) as error:
            raise BadGatewayError(str(error)) from None


def _read_instance(backend: Backend, contract: str) -> None:
    with _learning(backend) as (learner, connection):
        if not learner.read_instances(connection, [contract]):
            raise NotFoundError("there is no such contract on the chain")


def _described(backend: Backend, version: ContractVersion) -> Described:
    if (spec := backend.db.read(Reader.spec, version.wasm_hash)) is None:
        with _if_possible(), _learning(backend) as (learner, connection):
            learner.read_specs(connection, [version.wasm_hash])
        if (spec := backend.db.read(Reader.spec, version.wasm_hash)) is None:
            raise _not_yet(backend)
    if spec.interface is None:
        raise NoSpecError(f"this contract has no interface: {spec.problem}")
    return Described(version, spec, spec.interface)


def _numbered(known: list[ContractVersion], number: int) -> int:
    """Its place in the history."""
    with suppress(ValueError):
        return [version.version for version in known].index(number)
    raise NotFoundError(f"there is no version {number} of this contract")


def described(backend: Backend, contract: str, number: int | None = None) -> Described:
    known = versions(backend, contract)
    return _described(backend, known[-1 if number is None else _numbered(known, number)])


def callable_interface(backend: Backend, contract: str) -> Described:
    return _described(backend, versions(backend, contract, for_assets=NoSpecError)[-1])


def interface(backend: Backend, contract: str, choice: VersionChoice) -> Row:
    found = described(backend, contract, choice.version)
    return {
        "contract_id": contract,
        "has_events": bool(found.interface.events),
        "interface": found.interface.shown(),
        "fetched_at": found.spec.fetched_at,
        **(found.version._asdict() if choice.version is not None else {}),
    }


def refresh(backend: Backend, contract: str) -> Row:
    try:
        _read_instance(backend, contract)
    except NotFoundError:
        if backend.db.read(_versions, contract) is not None:  # An asset has events before anyone deploys its contract.
            raise
    callable_interface(backend, contract)
    return interface(backend, contract, VersionChoice())


def history(backend: Backend, contract: str, paging: HistoryPaging) -> Listing:
    known = versions(backend, contract)
    end = len(known)
    if paging.after:
        numbers = [version.version for version in known]
        if (number := int(paging.after.removeprefix("version:"))) not in numbers:
            raise BadRequestError(f"after: there is no version {number} of this contract")
        end = numbers.index(number)
    places = range(end - 1, max(end - paging.limit, 0) - 1, -1)
    rows = backend.db.read(lambda reader: [history_entry(reader, known, place) for place in places])
    cursor = f"version:{rows[-1]['version']}" if end > paging.limit else None
    extent = backend.db.read(Reader.list_coverage, EVENTS.name, contract)
    return Listing(rows, cursor, extent, {"contract_id": contract, "count": len(rows)})


def history_entry(reader: Reader, known: list[ContractVersion], place: int) -> Row:
    """Until both specs are in, nobody can say whether an upgrade broke anything."""
    previous = known[place - 1].wasm_hash if place else None
    old, new = (reader.spec(wasm_hash) if wasm_hash else None for wasm_hash in (previous, known[place].wasm_hash))
    changes = diff.diff(old.interface or Interface(), new.interface or Interface()) if old and new else None
    breaking = changes["breaking"] if changes else None if previous else False
    return known[place]._asdict() | {"previous_wasm_hash": previous, "breaking": breaking, "diff": changes}


def difference(backend: Backend, contract: str, choice: DiffChoice) -> Row:
    known = versions(backend, contract)
    second = len(known) - 1 if choice.second is None else _numbered(known, choice.second)
    first = second - 1 if choice.first is None else _numbered(known, choice.first)
    if first in (second, -1):
        raise BadRequestError("from and to are the same version" if first == second else "there is no earlier version")
    old, new = (_described(backend, known[place]).interface for place in (first, second))
    return {
        "contract_id": contract,
        "from": known[first].version,
        "to": known[second].version,
        "diff": diff.diff(old, new),
    }


def functions(backend: Backend, contract: str) -> Row:
    listed = [
        {
            "name": function.name,
            "inputs": shown_fields(function.inputs),
            "outputs": list(map(str, function.outputs)),
            "is_view": bool(function.outputs) and not _WRITES.match(function.name.lower()),
        }
        for function in callable_interface(backend, contract).interface.functions
    ]
    return {"contract_id": contract, "functions": listed}


def client_source(backend: Backend, contract: str, choice: SdkChoice) -> str:
    return typescript.client_source(contract, described(backend, contract, choice.version).interface)
