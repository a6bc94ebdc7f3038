"""Implements `reset`, which deletes all that was indexed from a network, and Dagster's record of it."""

import typer

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration import partitions
from lumen_etl.orchestration.command_instance import open_command_instance
from lumen_etl.store.postgres.database import Lock, lock_holders, open_database, scalar
from lumen_etl.store.retention.pruning import erase
from lumen_etl.store.schema.view_declarations import declared_with_views


def reset_database(settings: Settings, *, confirmed: bool) -> None:
    with open_database(settings) as database, database.connect() as connection:
        if database.network is None:
            raise ConfigError("nothing has been indexed yet")
        # Taking the follower's lock also keeps a follower from starting while the data is deleted.
        following = not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.FOLLOWER.value])
        if following or lock_holders(connection, Lock.BACKFILL):
            raise ConfigError("a follower or a backfill is writing to this database; stop it first")
        if not scalar(connection, "select pg_try_advisory_lock(%s, 0)", [Lock.SNAPSHOT.value]):
            raise ConfigError("a snapshot is being loaded into this database; stop it first")
        if not confirmed:
            typer.confirm(f"Delete everything indexed from {database.network}?", abort=True)
        dagster = open_command_instance(settings.model_copy(update={"network": database.network.passphrase}))
        with dagster.instance as instance:
            partitions.forget_everything(instance, dagster.read_names(), declared_with_views(connection))
        erase(connection)
    print(f"Deleted everything indexed from {database.network}. `lumen-etl up` starts over.")
