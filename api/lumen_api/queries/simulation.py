"""Calls a contract's function by having an RPC server simulate the transaction. Nothing is submitted to the network.

Importing this loads Numba and stellar-sdk, so the routes import it at the first call.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import polars as pl
from cachetools import TLRUCache

from lumen_api.backend import Backend
from lumen_api.http.errors import BadGatewayError, BadRequestError, SimulationFailedError
from lumen_api.http.parameters import Call
from lumen_api.http.replies import Row
from lumen_api.queries import interfaces
from lumen_api.reader import Reader
from lumen_etl.chain.networks import Network
from lumen_etl.contracts.arguments import encode_arguments
from lumen_etl.contracts.enrichment import DecodedEvent, enrich
from lumen_etl.contracts.naming import name_parts
from lumen_etl.contracts.spec import Function, Interface
from lumen_etl.errors import ChainError, SourceError
from lumen_etl.pipeline.transform.detached import run_detached
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.plugin import value
from lumen_etl.sources import rpc_simulation
from lumen_etl.sources.rpc_simulation import Simulation, SimulationError
from lumen_etl.store.coverage import progress
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.xdr import render

_log = logging.getLogger(__name__)
_decode = msgspec.json.decode
_MAX_ANSWER_BYTES, _ENTRY_BYTES = 2_000_000, 1_000
# Each answer is kept with its time to live. Sizes are of JSON, which takes several times as much once parsed.
_answers: TLRUCache[Any, tuple[float, Row]] = TLRUCache(
    _MAX_ANSWER_BYTES,
    lambda _, entry, now: now + entry[0],
    time.monotonic,
    getsizeof=lambda entry: _ENTRY_BYTES + len(msgspec.json.encode(entry[1])),
)
_answers_lock = threading.Lock()
_STORAGE = value().storage().json().alias("storage")


@dataclass(frozen=True)
class _Invocation:
    """A call of a contract's function, encoded and ready to simulate."""

    backend: Backend
    network: Network
    contract: str
    interface: Interface
    function: Function
    envelope: str
    """The transaction that makes the call, as base64 XDR."""
    cache_key: Hashable

    @classmethod
    def prepare(cls, backend: Backend, contract: str, request: Call) -> Self:
        """Looks the function up in the contract's interface, and encodes the request's arguments for it."""
        found = interfaces.callable_interface(backend, contract)
        if (function := found.interface.function(request.function)) is None:
            raise BadRequestError(f'contract has no function named "{request.function[:100]}"')
        arguments = encode_arguments(found.interface, function, request.args)
        network = backend.db.identify().network
        assert network
        envelope = rpc_simulation.invocation(network, contract, function.name, arguments, request.source_account)
        digest = hashlib.sha256(envelope.encode()).digest()  # The arguments can be large.
        # The key has the database's revision, so any write, such as a new ledger or a refresh, expires cached answers.
        cache_key = backend, found.version.wasm_hash, digest, backend.db.read(lambda reader: reader.revision)
        return cls(backend, network, contract, found.interface, function, envelope, cache_key)

    def run(self) -> tuple[Simulation, Row]:
        """Simulates the call. Returns the raw simulation, and the reply's fields for the decoded result."""
        with self.backend.rpc.client() as rpc:
            try:
                simulation = rpc_simulation.simulate(rpc, self.envelope)
            except SimulationError as error:
                raise self._to_api_error(error) from None
            except (SourceError, ChainError) as error:
                raise BadGatewayError(str(error)) from None
            finally:
                self.backend.db.write(progress.add_counts, rpc.take_counts())
        result = _decode(render.json_of(pl.Series([simulation.result], dtype=pl.Binary))[0])
        return simulation, {
            "contract_id": self.contract,
            "function": self.function.name,
            "result": name_parts(self.interface, self.function.result, result),
            "result_type": str(self.function.result),
            "simulated_at_ledger": simulation.ledger,
        }

    def _to_api_error(self, error: SimulationError) -> SimulationFailedError:
        """Returns the error to show for a failed simulation, with the name of the contract's error code if it has one.

        The name comes from the contract that raised the error, which can be another one that this contract called.
        """
        if error.code is None:
            return SimulationFailedError(f"simulation failed: {error}")
        raiser = error.raised_by or self.contract
        interface = self.interface if raiser == self.contract else self.backend.db.read(_current_interface, raiser)
        name = interface and interface.error_name(error.code)
        details = {"contract_id": raiser, "code": error.code, "name": name}
        return SimulationFailedError(f"simulation failed: {f'{name}: ' if name else ''}{error}", contract_error=details)


def _current_interface(reader: Reader, contract: str) -> Interface | None:
    """Returns the stored interface of the code that the contract runs now, or None if it is not known."""
    periods = reader.timeline(contract)
    stored = reader.spec(periods[-1].executable) if periods else None
    return stored.interface if stored else None


def call(backend: Backend, contract: str, request: Call) -> Row:
    """Returns the function's result. An identical call is answered from a cache for a short time."""
    invocation = _Invocation.prepare(backend, contract, request)
    with _answers_lock:
        entry = _answers.get(invocation.cache_key)
    if entry is None:
        entry = backend.settings.call_cache_ttl_secs, invocation.run()[1]
        with _answers_lock, suppress(ValueError):  # An answer can be too large to keep.
            _answers[invocation.cache_key] = entry
    return entry[1]


def simulate(backend: Backend, contract: str, request: Call) -> Row:
    """Returns the function's result, with the events, storage changes and plugins' rows that the call would produce."""
    invocation = _Invocation.prepare(backend, contract, request)
    simulation, answer = invocation.run()
    constants = Constants(invocation.network, backend.settings)
    outcome = run_detached(backend.catalog, constants, simulation.ledger + 1, simulation.effects)
    for failure in outcome.failures.values():
        _log.error("In a simulation, %s", failure)
    raw = outcome.batch.raw_rows()
    return answer | {
        "min_resource_fee": str(simulation.min_resource_fee),
        "events": [
            _serialize_event(row, contract, invocation.interface) for row in raw[EVENTS.name].iter_rows(named=True)
        ],
        "state_changes": [
            _serialize_change(row) for row in raw[CHANGES.name].with_columns(_STORAGE).iter_rows(named=True)
        ],
        "tables": outcome.tables,
        "failed_tables": sorted(outcome.failures),
    }


def _serialize_event(row: Row, contract: str, interface: Interface) -> Row:
    """Returns a simulated event for the reply. Only the called contract's events are enriched from `interface`."""
    event = DecodedEvent.of(_decode(row["decoded_topics"]), _decode(row["decoded_value"]), row["topics"], row["value"])
    is_from_called_contract = row["contract_id"] == contract and row["event_type"] == "contract"
    return {
        "contract_id": row["contract_id"] or None,
        "type": row["event_type"],
        "event": row["event_name"],
        "topics": event.topics,
        "data": event.value,
        "enriched": enrich(interface, event) if is_from_called_contract else None,
    }


def _serialize_change(row: Row) -> Row:
    """Returns a simulated storage change for the reply. An instance is shown as its storage, with no key."""
    shown = row["storage"] or row["decoded_value"]
    return {
        "contract_id": row["contract_id"],
        "change_type": row["change_type"],
        "durability": "instance" if row["storage"] else row["durability"],
        "key": None if row["storage"] else _decode(row["decoded_key"]),
        "value": shown and _decode(shown),
    }
