"""Chooses the Dagster instance in which a command records its runs, and the names that it uses there.

Lumen ETL's *own* instance is kept in its database, and `up` serves it. A *team's* instance is one that DAGSTER_HOME
names and that runs `build_definitions`. Its dagster.yaml is only ever read.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import dagster as dg

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, LumenError
from lumen_etl.orchestration import internals
from lumen_etl.orchestration.key_prefixes import record_names, recorded_names
from lumen_etl.orchestration.names import NO_PREFIX, Names
from lumen_etl.orchestration.process import process_database, use_settings
from lumen_etl.orchestration.storage import LumenStorage, open_instance

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CommandInstance:
    instance: dg.DagsterInstance

    def read_names(self) -> Names:
        """Returns the names that the definitions have in the instance now. A team can change them at any time."""
        with process_database().connect() as connection:
            return recorded_names(connection, self.instance) or NO_PREFIX


def open_command_instance(settings: Settings, *, for_workers: bool = False) -> CommandInstance:
    """Opens the team's instance if DAGSTER_HOME names one, and otherwise Lumen ETL's own.

    `for_workers` asks for the instance of runs that go to `lumen-etl worker`. That is always our own, since workers
    have no other, and they run the definitions that have no prefix.
    """
    use_settings(settings)
    team_instance = _open_team_instance(settings)
    if team_instance and not for_workers:
        return CommandInstance(team_instance)
    own = CommandInstance(open_instance(settings))
    if for_workers and own.read_names() != NO_PREFIX:
        raise ConfigError(
            "workers cannot share LumenStorage with definitions that have a key prefix; unset WORKER_RUNS"
        )
    if team_instance:
        internals.close_instance(team_instance)
        _log.warning("Runs on workers are recorded in Lumen ETL's own Dagster instance, and not in DAGSTER_HOME's.")
    return own


def has_team_instance(settings: Settings) -> bool:
    use_settings(settings)
    if instance := _open_team_instance(settings):
        internals.close_instance(instance)
    return instance is not None


def _open_team_instance(settings: Settings) -> dg.DagsterInstance | None:
    """Opens the instance of DAGSTER_HOME. Returns None if there is none, or it is our own, or its prefix is unknown."""
    if not (home := settings.dagster_home):
        return None
    instance = _load(home)
    stated = Names.parse(settings.dagster_key_prefix) if settings.dagster_key_prefix else None
    with process_database().connect() as connection:
        recorded = recorded_names(connection, instance)
        if stated and not recorded:
            record_names(connection, instance, stated)
    if stated and recorded and stated != recorded:
        raise ConfigError(
            f"DAGSTER_KEY_PREFIX is {stated.prefix_text}, but Lumen ETL's assets have the key prefix "
            f"{recorded.prefix_text} in the Dagster instance of {home}; unset it, or run the new definitions first"
        )
    names = recorded or stated
    is_own = internals.has_storage(instance, LumenStorage) and names in (None, NO_PREFIX)
    if names and not is_own:
        return instance
    internals.close_instance(instance)
    if not is_own:
        _log.warning(
            "The Dagster instance of %s has not run Lumen ETL's definitions on this database, so this command uses "
            "Lumen ETL's own instance. To use yours, start it once, or set DAGSTER_KEY_PREFIX to their key prefix.",
            home,
        )
    return None


def _load(home: Path) -> dg.DagsterInstance:
    if not home.is_dir():
        raise ConfigError(f"DAGSTER_HOME: {home} is not a folder")
    try:
        return internals.load_instance_without_output_capture(home)
    except LumenError:
        raise
    except Exception as error:  # A dagster.yaml can name any class, and so cause any error.
        reason = " ".join(str(error).split())
        raise ConfigError(f"DAGSTER_HOME: the Dagster instance of {home} cannot be opened: {reason}") from None
