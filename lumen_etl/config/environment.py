"""Writes settings into environment variables, for the two readers that cannot be passed a `Settings` object.

Those are plugins that read `os.environ`, and child processes. Lumen ETL's own code is passed its settings.
"""

import os

from dotenv import dotenv_values

from lumen_etl.config.settings import ENV_FILE, Settings

# A child may run in another folder, so it is always given these as absolute paths.
_PATH_SETTINGS = {"lumen_home", "plugins_dir", "lake_url", "extract_url", "extract_out_url", "dump_url", "dagster_home"}


def expose_to_plugins(**overrides: str) -> None:
    """Puts these settings, named by field, into this process's environment."""
    os.environ.update({name.upper(): text for name, text in overrides.items()})


def expose_env_file_to_plugins() -> None:
    """Puts the settings in `.env` into this process's environment, except those that it has already.

    The file's other variables are left out. They may be another program's secrets, or would redirect our libraries.
    """
    already_set = {name.upper() for name in os.environ}
    for name, text in dotenv_values(ENV_FILE, encoding="utf-8-sig").items():
        if text is not None and name.lower() in Settings.model_fields and name.upper() not in already_set:
            os.environ[name.upper()] = text


def child_environment(settings: Settings) -> dict[str, str]:
    """Returns the environment in which a child process loads these same settings, whatever folder it runs in.

    A variable that already gives the right value keeps its text. That text is part of the version of any table whose
    plugin reads the variable, and the version must be the same in every process.
    """
    inherited = Settings(_env_file=None).as_environment()
    changes = {
        name.upper(): text
        for name, text in settings.as_environment().items()
        if text != inherited[name] or (text and name in _PATH_SETTINGS)
    }
    return {name: text for name, text in os.environ.items() if name.upper() not in changes} | changes
