"""Stores contracts' interfaces by WASM hash, and the contract instances that were read over RPC.

An *interface* is the spec in a contract's WASM. An *instance* is the ledger entry that names a contract's code and
holds its instance storage. Both tables are also queues: a row with a `due_at` is still to be fetched.
"""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from lumen_etl.contracts.spec import Code, Interface
from lumen_etl.store.postgres.database import Connection

Queue = Literal["specs", "instances"]
_KEYS = {"specs": "wasm_hash", "instances": "contract_id"}
_FIRST_RETRY_SECS, _LAST_RETRY_SECS = 2, 3600


class StoredSpec(NamedTuple):
    """The interface that was read from one WASM. If there is none, `problem` may say why."""

    interface: Interface | None
    problem: str | None
    fetched_at: datetime


class StoredInstance(NamedTuple):
    """A contract's instance. It last changed in `modified_ledger`, and was read when the tip was `read_ledger`."""

    modified_ledger: int
    read_ledger: int
    read_at: datetime
    plugin_rows: dict[str, list[dict[str, Any]]]
    """By table, the rows that plugins made of the instance."""


def read_spec(connection: Connection, wasm_hash: str) -> StoredSpec | None:
    """Returns what was read from a WASM, or None if it has not been fetched."""
    query = "select interface, problem, fetched_at from lumen.specs where wasm_hash = %s and fetched_at is not null"
    if (row := connection.execute(query, [wasm_hash]).fetchone()) is None:
        return None
    return StoredSpec(row[0] and msgspec.json.decode(row[0], type=Interface), *row[1:])


def record_specs(connection: Connection, codes: Iterable[Code]) -> None:
    """Stores the interface of each code that has not been stored before. Call it under the publish lock."""
    for code in codes:
        connection.execute(
            """insert into lumen.specs as stored values (%s, %s, %s, %s, now(), null) on conflict (wasm_hash)
               do update set (section, interface, problem, fetched_at, due_at) =
                   (excluded.section, excluded.interface, excluded.problem, now(), null)
               where stored.fetched_at is null""",
            [
                code.wasm_hash,
                code.section,
                code.interface and msgspec.json.encode(code.interface).decode(),
                code.problem,
            ],
        )


def read_instances(connection: Connection, contracts: Collection[str]) -> dict[str, StoredInstance]:
    """Returns the fetched instances of these contracts. A contract that has none is left out."""
    query = """select contract_id, modified_ledger, read_ledger, read_at, plugin_rows from lumen.instances
               where contract_id = any(%s) and modified_ledger is not null"""
    rows = connection.execute(query, [list(contracts)])
    return {row[0]: StoredInstance(row[1], row[2], row[3], msgspec.json.decode(row[4])) for row in rows}


def record_instance(connection: Connection, contract: str, modified: int, latest: int, plugin_rows: object) -> None:
    """Stores a fetched instance and takes it off the queue, unless a reading from a later ledger is stored.

    `modified` is the ledger in which the instance last changed, and `latest` is the newest ledger of the RPC server.
    """
    connection.execute(
        """insert into lumen.instances as stored
               (contract_id, modified_ledger, read_ledger, plugin_rows, read_at, due_at)
           values (%s, %s, %s, %s, now(), null) on conflict (contract_id)
           do update set (modified_ledger, read_ledger, plugin_rows, read_at, due_at, attempts) =
               (excluded.modified_ledger, excluded.read_ledger, excluded.plugin_rows, now(), null, 0)
           where excluded.read_ledger >= coalesce(stored.read_ledger, 0)""",
        [contract, modified, latest, msgspec.json.encode(plugin_rows).decode()],
    )


def record_absent(connection: Connection, contracts: Collection[str]) -> None:
    """Takes contracts off the queue because they are not on the chain.

    An asset's contract, for example, is absent until somebody deploys it.
    """
    connection.execute("update lumen.instances set due_at = null where contract_id = any(%s)", [list(contracts)])


def want_instances(connection: Connection, contracts: Collection[str], *, unbroken_since: int | None = None) -> None:
    """Queues a fetch of the instances that have never been asked for.

    With `unbroken_since`, the contracts have events or calls in coverage that runs unbroken from there. An instance is
    then also fetched again if it was absent until its first event, or was last read before that ledger.
    """
    connection.execute(
        """insert into lumen.instances as stored (contract_id, has_events)
           select unnest(%(contracts)s::text[]), %(since)s::int4 is not null
           on conflict (contract_id) do update set has_events = true, due_at = now()
           where excluded.has_events and (not stored.has_events and stored.read_ledger is null
                                          or stored.due_at is null and stored.read_ledger + 1 < %(since)s)""",
        {"contracts": sorted(filter(None, contracts)), "since": unbroken_since},
    )


def reread_instances(connection: Connection) -> None:
    """Queues every fetched instance again, because the rows that plugins made of it are out of date."""
    connection.execute("update lumen.instances set due_at = now() where modified_ledger is not null and due_at is null")


def claim_due(connection: Connection, queue: Queue, limit: int) -> list[str]:
    """Returns up to `limit` WASM hashes or contract ids that are due to be fetched.

    It schedules their next try at once, with exponential backoff, so that a failure or a crash needs no further step.
    """
    rows = connection.execute(
        f"""update lumen.{queue} set attempts = attempts + 1,
                due_at = now() + make_interval(secs => least({_FIRST_RETRY_SECS} * 2 ^ least(attempts, 20),
                                                             {_LAST_RETRY_SECS}))
            where {_KEYS[queue]} in (select {_KEYS[queue]} from lumen.{queue} where due_at <= now()
                                     order by due_at limit %s for update skip locked)
            returning {_KEYS[queue]}""",
        [limit],
    )
    return [name for (name,) in rows]
