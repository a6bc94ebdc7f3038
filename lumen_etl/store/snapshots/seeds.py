"""Tells seeds from history in SQL, and keeps the seeds that newer rows have displaced.

A seed has no row in an append table to fall back to. So a displaced one is saved as JSON in `lumen.displaced_seeds`,
where a rewrite that removes the newer row finds it, and so does a read of an earlier ledger. An archived entry's last
value is saved there too, since the row of its eviction displaces it.
"""

from psycopg import sql

from lumen_etl.chain.positions import LAST_INDEX
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.ddl import key_digest, physical
from lumen_etl.store.schema.tables import TableSpec

# Selects the snapshot that is in force for the contract of the row `alias`, if it is fully loaded.
_SNAPSHOT_ID = """(select case when is_loaded then id end from lumen.snapshots
                   where table_name = {name} and snapshots.contract_id in ({every_contract}, {alias}.contract_id)
                   order by snapshots.contract_id = {every_contract} limit 1)"""


def is_seed(alias: str | None = None) -> sql.Composed:
    """Returns an SQL condition that is true for a seed: a row before the first transaction that no fee caused."""
    table = [alias] if alias else []
    position, tx_hash = sql.Identifier(*table, "position"), sql.Identifier(*table, "tx_hash")
    return sql.SQL("({} <= {} and {} is null)").format(position, LAST_INDEX, tx_hash)


def save_displaced(spec: TableSpec, seeds: sql.Composable, snapshot_id: int | None = None) -> sql.Composed:
    """Returns a statement that saves the rows of the query `seeds`, under this snapshot or else the one in force."""
    return sql.SQL(
        """insert into lumen.displaced_seeds
           select * from (select {name}, {id}::int8 as id, {digest}, ledger, to_jsonb("$seed")
                          from ({seeds}) as "$seed") as saved where id is not null on conflict do nothing"""
    ).format(name=spec.name, id=snapshot_id or _snapshot_id(spec, "$seed"), digest=key_digest(spec), seeds=seeds)


def displaced_of(spec: TableSpec, keys: sql.Composable) -> sql.Composed:
    """Returns a query for the displaced seeds of some keys, with the latest table's columns.

    `keys` is a query for rows that have the table's key and `contract_id`.
    """
    return sql.SQL(
        """select "$seed".* from (select {digest} as digest, {id} as id from ({keys}) as "$key") as wanted
           join lumen.displaced_seeds on (table_name, snapshot_id, key_digest) = ({name}, wanted.id, wanted.digest),
           jsonb_populate_record(null::{table}, displaced_seeds.seed) as "$seed" """
    ).format(
        name=spec.name, id=_snapshot_id(spec, "$key"), digest=key_digest(spec), keys=keys, table=physical(spec.name)
    )


def delete_unused(connection: Connection) -> None:
    """Deletes the displaced seeds of snapshots that were replaced or never published. Hold `Lock.SNAPSHOT`."""
    connection.execute(
        """delete from lumen.displaced_seeds as saved where not exists
           (select from lumen.snapshots where (table_name, id) = (saved.table_name, saved.snapshot_id))"""
    )


def _snapshot_id(spec: TableSpec, alias: str) -> sql.Composed:
    return sql.SQL(_SNAPSHOT_ID).format(name=spec.name, every_contract=EVERY_CONTRACT, alias=sql.Identifier(alias))
