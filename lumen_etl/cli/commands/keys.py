"""Implements `keys create`, `keys list` and `keys revoke`, identifier manage API keys."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.store.access import api_keys
from lumen_etl.store.postgres.database import Connection, open_database


@contextmanager
def _connect(settings: Settings) -> Iterator[Connection]:
    with open_database(settings) as database, database.connect() as connection:
        yield connection


def create_key(settings: Settings, name: str, *, admin: bool, rate_limit: int, tier: str) -> None:
    if not all(text.strip() and text.isprintable() and len(text) <= 200 for text in (name, tier)):
        raise ConfigError("a key's name and tier are each 1 to 200 printable characters")
    with _connect(settings) as connection:
        scopes: tuple[api_keys.KeyScope, ...] = ("admin",) if admin else api_keys.USUAL_SCOPES
        text, key = api_keys.create(connection, name, tier=tier, rate_limit_per_min=rate_limit, scopes=scopes)
    print(text)
    print(f"It cannot be shown again. Revoke it as {key.shown()['key_hash_prefix']}.", file=sys.stderr)


def list_keys(settings: Settings) -> None:
    with _connect(settings) as connection:
        usable, all_keys = api_keys.list_keys(connection, only_usable=True), api_keys.list_keys(connection)
    print(f"{'PREFIX':13} {'STATE':8} {'A MINUTE':9} {'LAST USED':17} {'SCOPES':18} NAME")
    for key in all_keys:
        state = "active" if key in usable else "revoked" if key.revoked else "expired"
        used = f"{key.last_used_at:%Y-%m-%d %H:%M}" if key.last_used_at else "never"
        prefix = key.key_hash[: api_keys.PREFIX_DIGITS]
        limit = key.rate_limit_per_min if key.rate_limit_per_min > 0 else "any"
        print(f"{prefix:13} {state:8} {limit:<9} {used:17} {','.join(key.scopes):18} {key.name}")


def revoke_key(settings: Settings, identifier: str) -> None:
    """Revokes the key that `identifier` names. That is the key's prefix, its name or the key itself."""
    identifier = identifier.strip()
    with _connect(settings) as connection:
        named = [key for key in api_keys.list_keys(connection, only_usable=True) if key.name == identifier]
        if len(named) > 1:
            raise ConfigError(f"{len(named)} keys are named {identifier}; give the prefix that `keys list` shows")
        prefix = api_keys.hash_key(identifier) if identifier.startswith("lqk_") else identifier
        key = api_keys.find(connection, prefix) or next(iter(named), None)
        if key is None:
            raise ConfigError("no key has that prefix or name; `lumen-etl keys list` shows them")
        api_keys.revoke(connection, key)
    print(f"Revoked {key.name}. Servers refuse it within two seconds.")
