"""Records in the database which key prefix Lumen ETL's assets have in each Dagster instance.

The definitions record theirs on each sensor tick and in each run, and the commands read it. So the prefix is written
in one place, the team's code, and a command cannot report on the team's own asset named `events` by mistake.
"""

import dagster as dg

from lumen_etl.orchestration import internals
from lumen_etl.orchestration.names import Names
from lumen_etl.store.postgres.database import Connection, scalar


def recorded_names(connection: Connection, instance: dg.DagsterInstance) -> Names | None:
    """Returns the names that this database's assets have in the instance, or None if it is not known to have them."""
    query = "select key_prefix from lumen.dagster_instances where instance_id = %s"
    key_prefix = scalar(connection, query, [internals.storage_id(instance)])
    return None if key_prefix is None else Names(tuple(key_prefix))


def record_names(connection: Connection, instance: dg.DagsterInstance, names: Names) -> None:
    if not internals.is_in_memory(instance) and recorded_names(connection, instance) != names:
        connection.execute(
            """insert into lumen.dagster_instances values (%s, %s)
               on conflict (instance_id) do update set key_prefix = excluded.key_prefix""",
            [internals.storage_id(instance), list(names.key_prefix)],
        )
