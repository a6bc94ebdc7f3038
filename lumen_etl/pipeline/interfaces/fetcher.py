"""Fetches from RPC the contract instances and interfaces that the indexed ledgers do not show.

A contract's instance is the storage entry that names its code, and its interface is the contract spec inside that
code. Writers queue in the database the contracts and WASM hashes that they know nothing of, and this module works
through those queues. An observation is a place where a contract's code was seen.
"""

import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from lumen_etl.chain.positions import INDEX_BITS, OPERATION_BITS
from lumen_etl.config.settings import Settings
from lumen_etl.contracts.timeline import is_reference
from lumen_etl.contracts.wasm import read_code
from lumen_etl.errors import LumenError
from lumen_etl.pipeline.plugins.catalog import Catalog
from lumen_etl.pipeline.transform.detached import run_detached
from lumen_etl.pipeline.transform.runner import Constants
from lumen_etl.sources import rpc_entries
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.store.coverage import progress
from lumen_etl.store.coverage.fill_rewinds import rewinding_fills
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.interfaces.enrichment_rewinds import publishing_interfaces
from lumen_etl.store.postgres.database import Connection, Database
from lumen_etl.store.publishing import publishing
from lumen_etl.xdr.compose import loose_change

_log = logging.getLogger(__name__)

_WASMS_PER_CALL = 20  # One WASM can be over 100 kB.
_PAUSE_SECS = 1
_MAX_PAUSE_SECS = 60


class InterfaceFetcher:
    """Reads contract instances and code from an RPC server, and stores what they show."""

    def __init__(self, settings: Settings, database: Database, catalog: Catalog, rpc: RpcClient) -> None:
        self._settings, self._database, self._catalog, self._rpc = settings, database, catalog, rpc

    def catch_up(self, rounds: int = sys.maxsize) -> bool:
        """Fetches what is due in the queues, until nothing is left or `rounds` batches are done.

        Returns False after a failure, which is logged and leaves the rest for a later call.
        """
        try:
            with self._database.connect() as connection:
                specs.want_instances(connection, self._settings.contract_ids | self._settings.factory_ids)
                for _ in range(rounds):
                    if not self._fetch_due(connection):
                        break
        except (LumenError, psycopg.Error) as error:
            _log.warning("Contract interfaces will be fetched later: %s", " ".join(str(error).split()))
            return False
        return True

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Calls `catch_up` repeatedly while the block runs, with longer pauses after failures.

        It uses a separate thread, so that a slow server never delays a ledger.
        """
        stop = threading.Event()

        def run() -> None:
            pause: float = 0
            while not stop.wait(pause):
                pause = _PAUSE_SECS if self.catch_up() else min(2 * pause + _PAUSE_SECS, _MAX_PAUSE_SECS)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
        thread.join(self._settings.rpc_timeout_secs)

    def _fetch_due(self, connection: Connection) -> bool:
        """Fetches one batch from each queue. Returns whether anything was due."""
        if hashes := specs.claim_due(connection, "specs", _WASMS_PER_CALL):
            self.read_specs(connection, hashes)
        if contracts := specs.claim_due(connection, "instances", rpc_entries.MAX_KEYS):
            self.read_instances(connection, contracts)
        return bool(hashes or contracts)

    def read_specs(self, connection: Connection, hashes: Sequence[str]) -> None:
        """Fetches the code with these WASM hashes and stores its interfaces. Missing code is counted as a failure."""
        with self._counting_calls(connection):
            codes = [read_code(wasm) for wasm in rpc_entries.read_wasms(self._rpc, hashes).values()]
        progress.add_counts(connection, {"spec_fetch_failures": len(hashes) - len(codes)})
        if codes:
            with publishing_interfaces(connection, {}, codes):
                specs.record_specs(connection, codes)

    def read_instances(self, connection: Connection, contracts: Sequence[str]) -> Collection[str]:
        """Fetches and stores these contracts' instances, and returns the contracts that have one on the chain.

        The others are recorded as absent, unless the server is behind the database.
        """
        last_indexed = progress.read_progress(connection).last_ledger or 0
        with self._counting_calls(connection):
            instances, latest = rpc_entries.read_instances(self._rpc, contracts)
            executables = {
                contract: rpc_entries.executable_in(reading.value) for contract, reading in instances.items()
            }
            referred = rpc_entries.read_references(self._rpc, list(set(filter(is_reference, executables.values()))))
        observations = {
            contract: [reading.observation(executables[contract])] for contract, reading in instances.items()
        }
        observations |= {name: [reading.observation(reading.value)] for name, reading in referred.items()}
        rows = self._plugin_rows({c: reading.value.to_xdr_bytes() for c, reading in instances.items()}, latest)
        if instances:  # Publishing clears every reader's cache, so it is skipped when nothing was found.
            with rewinding_fills(connection, list(instances)), publishing_interfaces(connection, observations, []):
                contract_versions.record(connection, observations)
                for contract, reading in instances.items():
                    specs.record_instance(connection, contract, reading.modified, reading.latest, rows[contract])
        if latest >= last_indexed:  # A node that is behind may not have seen a deployment yet.
            with publishing(connection) as publication:
                publication.has_changes = False  # Only the queue of fetches changes.
                specs.record_absent(connection, set(contracts) - instances.keys())
        return instances.keys()

    def _plugin_rows(self, instances: dict[str, bytes], ledger: int) -> dict[str, dict[str, list[Any]]]:
        """Returns the rows that the plugins make of these instances' XDR, by contract and then by table.

        They let the API serve a contract's state and token metadata before any indexed ledger changes its instance.
        """
        rows: dict[str, dict[str, list[Any]]] = {contract: defaultdict(list) for contract in instances}
        key = rpc_entries.INSTANCE_KEY.to_xdr_bytes()
        # Each instance is presented as an update in a transaction of its own.
        changes = [
            loose_change(number << OPERATION_BITS + INDEX_BITS, contract, "updated", "persistent", key, value)
            for number, (contract, value) in enumerate(instances.items(), 1)
        ]
        if changes:
            constants = Constants(self._rpc.network(), self._settings)
            for table, found in run_detached(self._catalog, constants, ledger, changes).tables.items():
                for row in found:
                    rows[row["contract_id"]][table].append(row)
        return rows

    @contextmanager
    def _counting_calls(self, connection: Connection) -> Iterator[None]:
        """Adds the block's RPC calls to the database's counters, and one failed fetch if the block raises."""
        failures = 1
        try:
            yield
            failures = 0
        finally:
            progress.add_counts(connection, {**self._rpc.take_counts(), "spec_fetch_failures": failures})
