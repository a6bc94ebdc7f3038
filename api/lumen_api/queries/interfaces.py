"""Answers questions about a contract's *interface* (its spec) and its *versions*, one for each WASM that it has run.

What is not stored yet is fetched during the request, if there is an RPC server.
"""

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
# An interface does not say which functions write, so `is_view` is a guess from the start of the name.
_WRITING_PREFIXES = re.compile(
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
class VersionInterface:
    """One version of a contract, with its stored record and the parsed interface from that record."""

    version: ContractVersion
    spec: StoredSpec
    interface: Interface


def _stored_versions(reader: Reader, contract: str) -> list[ContractVersion] | None:
    """Returns the contract's versions, oldest first.

    The result is None for a Stellar Asset Contract, and empty while the contract's current code is not known.
    """
    current = next((period.executable for period in reader.timeline(contract)[::-1]), timeline.UNKNOWN)
    if timeline.is_wasm(current):
        return reader.cached(("versions", contract), lambda: contract_versions.versions(reader.connection, contract))
    is_asset = current == timeline.ASSET or describe_tokens(reader, [contract]).get(contract, {}).get("asset")
    return None if is_asset else []


def versions(backend: Backend, contract: str, *, asset_error: type[ApiError] = NotFoundError) -> list[ContractVersion]:
    """Returns the contract's versions, oldest first, fetching its instance if its code is not known.

    Raises `asset_error` for a Stellar Asset Contract, and `SpecUnavailableError` if the code is still not known.
    """
    if (found := backend.db.read(_stored_versions, contract)) == []:
        with _ignoring_failed_fetch():
            _fetch_instance(backend, contract)
        found = backend.db.read(_stored_versions, contract)
    if found is None:
        raise asset_error(_IS_ASSET)
    if not found:
        raise _not_fetched_error(backend)
    return found


@contextmanager
def _ignoring_failed_fetch() -> Iterator[None]:
    """Suppresses the error of a fetch that could not be made, but not the finding that a contract does not exist."""
    try:
        yield
    except NotFoundError:
        raise
    except ApiError:
        return


def _not_fetched_error(backend: Backend) -> SpecUnavailableError:
    remedy = "try again later" if backend.settings.rpc_url else "that needs RPC_URL, or the ledger of its upload"
    return SpecUnavailableError(f"the interface has not been fetched yet; {remedy}")


@contextmanager
def _fetcher(backend: Backend) -> Iterator[tuple["InterfaceFetcher", Connection]]:
    """Yields a fetcher of interfaces and a connection for it to write on.

    A failure of RPC becomes `BadGatewayError`.
    """
    with backend.rpc.client() as rpc, backend.db.identify().connect() as connection:
        # The import is here because it loads Numba, which most workers never need.
        from lumen_etl.pipeline.interfaces.fetcher import InterfaceFetcher

        try:
            yield InterfaceFetcher(backend.settings, backend.db.identify(), backend.catalog, rpc), connection
        except (SourceError, ChainError) as error:
            raise BadGatewayError(str(error)) from None


def _fetch_instance(backend: Backend, contract: str) -> None:
    """Fetches the contract's instance over RPC and records its code. Raises `NotFoundError` if the chain has none."""
    with _fetcher(backend) as (fetcher, connection):
        if not fetcher.read_instances(connection, [contract]):
            raise NotFoundError("there is no such contract on the chain")


def _load_interface(backend: Backend, version: ContractVersion) -> VersionInterface:
    """Returns the interface of one version, fetching its WASM if need be. Raises if the WASM has no interface."""
    if (spec := backend.db.read(Reader.spec, version.wasm_hash)) is None:
        with _ignoring_failed_fetch(), _fetcher(backend) as (fetcher, connection):
            fetcher.read_specs(connection, [version.wasm_hash])
        if (spec := backend.db.read(Reader.spec, version.wasm_hash)) is None:
            raise _not_fetched_error(backend)
    if spec.interface is None:
        raise NoSpecError(f"this contract has no interface: {spec.problem}")
    return VersionInterface(version, spec, spec.interface)


def _index_of_version(known: list[ContractVersion], number: int) -> int:
    """Returns the index in `known` of the version with this number, or raises `NotFoundError`."""
    with suppress(ValueError):
        return [version.version for version in known].index(number)
    raise NotFoundError(f"there is no version {number} of this contract")


def interface_of(backend: Backend, contract: str, number: int | None = None) -> VersionInterface:
    """Returns the interface of the contract's version `number`, or of its current version if that is None."""
    known = versions(backend, contract)
    return _load_interface(backend, known[-1 if number is None else _index_of_version(known, number)])


def callable_interface(backend: Backend, contract: str) -> VersionInterface:
    """Returns the current interface for calling the contract. Raises `NoSpecError` for a Stellar Asset Contract."""
    return _load_interface(backend, versions(backend, contract, asset_error=NoSpecError)[-1])


def interface(backend: Backend, contract: str, choice: VersionChoice) -> Row:
    """Returns the reply that shows an interface. It has the version's details only if the caller chose a version."""
    found = interface_of(backend, contract, choice.version)
    return {
        "contract_id": contract,
        "has_events": bool(found.interface.events),
        "interface": found.interface.shown(),
        "fetched_at": found.spec.fetched_at,
        **(found.version._asdict() if choice.version is not None else {}),
    }


def refresh(backend: Backend, contract: str) -> Row:
    """Fetches the contract's instance again, and returns the reply that shows its current interface."""
    try:
        _fetch_instance(backend, contract)
    except NotFoundError:
        if (
            backend.db.read(_stored_versions, contract) is not None
        ):  # An asset has events before anyone deploys its contract.
            raise
    callable_interface(backend, contract)
    return interface(backend, contract, VersionChoice())


def history(backend: Backend, contract: str, paging: HistoryPaging) -> Listing:
    """Returns a page of the contract's versions, newest first, each with how it differs from the one before."""
    known = versions(backend, contract)
    end = len(known)
    if paging.after:
        numbers = [version.version for version in known]
        if (number := int(paging.after.removeprefix("version:"))) not in numbers:
            raise BadRequestError(f"after: there is no version {number} of this contract")
        end = numbers.index(number)
    indexes = range(end - 1, max(end - paging.limit, 0) - 1, -1)
    rows = backend.db.read(lambda reader: [history_entry(reader, known, index) for index in indexes])
    cursor = f"version:{rows[-1]['version']}" if end > paging.limit else None
    coverage = backend.db.read(Reader.list_coverage, EVENTS.name, contract)
    return Listing(rows, cursor, coverage, {"contract_id": contract, "count": len(rows)})


def history_entry(reader: Reader, known: list[ContractVersion], index: int) -> Row:
    """Returns the version at `index` in `known`, with how it differs from the one before.

    After an upgrade, `diff` and `breaking` are None until both versions' interfaces have been fetched.
    """
    previous = known[index - 1].wasm_hash if index else None
    old, new = (reader.spec(wasm_hash) if wasm_hash else None for wasm_hash in (previous, known[index].wasm_hash))
    changes = diff.diff(old.interface or Interface(), new.interface or Interface()) if old and new else None
    breaking_without_diff = None if previous else False
    breaking = changes["breaking"] if changes else breaking_without_diff
    return known[index]._asdict() | {"previous_wasm_hash": previous, "breaking": breaking, "diff": changes}


def difference(backend: Backend, contract: str, choice: DiffChoice) -> Row:
    """Returns how two versions differ. By default they are the current version and the one before it."""
    known = versions(backend, contract)
    second = len(known) - 1 if choice.second is None else _index_of_version(known, choice.second)
    first = second - 1 if choice.first is None else _index_of_version(known, choice.first)
    if first in (second, -1):
        raise BadRequestError("from and to are the same version" if first == second else "there is no earlier version")
    old, new = (_load_interface(backend, known[index]).interface for index in (first, second))
    return {
        "contract_id": contract,
        "from": known[first].version,
        "to": known[second].version,
        "diff": diff.diff(old, new),
    }


def functions(backend: Backend, contract: str) -> Row:
    """Returns the reply that lists the functions in the contract's current interface."""
    listed = [
        {
            "name": function.name,
            "inputs": shown_fields(function.inputs),
            "outputs": list(map(str, function.outputs)),
            "is_view": bool(function.outputs) and not _WRITING_PREFIXES.match(function.name.lower()),
        }
        for function in callable_interface(backend, contract).interface.functions
    ]
    return {"contract_id": contract, "functions": listed}


def client_source(backend: Backend, contract: str, choice: SdkChoice) -> str:
    """Returns the source of a TypeScript client for the contract."""
    return typescript.client_source(contract, interface_of(backend, contract, choice.version).interface)
