"""Makes the first admin key of the API, which `up` and `demo` leave in a file for the operator."""

import os
from pathlib import Path

from lumen_etl.config.settings import Settings
from lumen_etl.store.access import api_keys
from lumen_etl.store.postgres.database import open_database


def first_admin_key(settings: Settings) -> Path | None:
    """Returns the file that holds the first admin key, or None if the file is gone or its key no longer works.

    It first makes the key and the file, if the database has never had an admin key.
    """
    with open_database(settings) as database, database.connect() as connection:
        path = settings.lumen_home / f"admin-{connection.info.dbname.replace('/', '_')}.key"
        if not any("admin" in key.scopes for key in api_keys.list_keys(connection)):
            settings.lumen_home.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            with (
                connection.transaction(),
                os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
            ):
                file.write(api_keys.create(connection, "admin", rate_limit_per_min=0, scopes=["admin"])[0] + "\n")
        usable = {key.key_hash for key in api_keys.list_keys(connection, only_usable=True)}
    return path if path.exists() and api_keys.hash_key(path.read_text().strip()) in usable else None
