"""Creates, finds and revokes API keys. The database holds only a hash of each key's text."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID

from lumen_etl.store.postgres.database import Connection

KeyScope = Literal["read", "rpc", "webhooks", "admin"]
USUAL_SCOPES: tuple[KeyScope, ...] = ("read", "rpc", "webhooks")
DEFAULT_RATE_LIMIT = 60
PREFIX_DIGITS = 12
_COLUMNS = """key_hash, owner, name, tier, rate_limit_per_min, scopes, expires_at, created_at, last_used_at,
              coalesce(revocation_scheduled_at <= now(), false), revocation_scheduled_at"""
# An SQL condition on `lumen.api_keys`: the key has neither expired nor been revoked.
USABLE = "coalesce(least(revocation_scheduled_at, expires_at) > now(), true)"
# An SQL condition on `lumen.subscriptions`: the owner still has a usable key.
HAS_A_KEY = f"owner in (select owner from lumen.api_keys where {USABLE})"


class ApiKey(NamedTuple):
    """The stored record of an API key."""

    key_hash: str
    owner: UUID
    """It stays the same when the key is rotated, so subscriptions belong to it and not to the key."""
    name: str
    tier: str
    rate_limit_per_min: int
    scopes: list[KeyScope]
    expires_at: datetime | None
    created_at: datetime
    last_used_at: datetime | None
    revoked: bool
    revocation_scheduled_at: datetime | None

    def shown(self) -> dict[str, Any]:
        """Returns the fields that the API and the commands show, with no owner and only a prefix of the hash."""
        fields = self._asdict()
        del fields["owner"]
        return {"key_hash_prefix": fields.pop("key_hash")[:PREFIX_DIGITS], **fields}

    def allows(self, scope: KeyScope) -> bool:
        return scope in self.scopes or "admin" in self.scopes


def hash_key(text: str) -> str:
    """Returns the hash under which a key's text is stored."""
    return hashlib.sha256(text.encode()).hexdigest()


def create(
    connection: Connection,
    name: str,
    *,
    tier: str = "free",
    rate_limit_per_min: int = DEFAULT_RATE_LIMIT,
    scopes: Sequence[KeyScope] = USUAL_SCOPES,
    expires_at: datetime | None = None,
    owner: UUID | None = None,
) -> tuple[str, ApiKey]:
    """Creates a key, and returns its text and its record. The text is not stored, so it cannot be shown again."""
    text = "lqk_" + secrets.token_hex(32)
    rows = connection.execute(
        f"""insert into lumen.api_keys (key_hash, owner, name, tier, rate_limit_per_min, scopes, expires_at)
            values (%s, coalesce(%s, gen_random_uuid()), %s, %s, %s, %s, %s) returning {_COLUMNS}""",
        [hash_key(text), owner, name, tier, rate_limit_per_min, list(scopes), expires_at],
    )
    return text, ApiKey(*rows.fetchall()[0])


def authenticate(connection: Connection, key_hash: str) -> ApiKey | None:
    """Returns the key with this hash if it is usable now, or None. It updates `last_used_at` at most once a minute."""
    query = f"select {_COLUMNS} from lumen.api_keys where key_hash = %s and {USABLE}"
    if row := connection.execute(query, [key_hash]).fetchone():
        connection.execute(
            """update lumen.api_keys set last_used_at = now()
               where key_hash = %s and coalesce(last_used_at < now() - interval '1 minute', true)""",
            [key_hash],
        )
    return ApiKey(*row) if row else None


def list_keys(connection: Connection, *, only_usable: bool = False) -> list[ApiKey]:
    """Returns the keys, newest first. `only_usable` leaves out those that have expired or been revoked."""
    query = f"select {_COLUMNS} from lumen.api_keys where not %s or {USABLE} order by created_at desc, key_hash"
    return [ApiKey(*row) for row in connection.execute(query, [only_usable])]


def find(connection: Connection, prefix: str) -> ApiKey | None:
    """Returns the one key whose hash starts with `prefix`, or None. The prefix needs at least PREFIX_DIGITS digits."""
    found = [
        key for key in list_keys(connection) if len(prefix) >= PREFIX_DIGITS and key.key_hash.startswith(prefix.lower())
    ]
    return found[0] if len(found) == 1 else None


def revoke(connection: Connection, key: ApiKey, grace_seconds: int = 0) -> ApiKey:
    """Makes a key stop working after `grace_seconds`, or sooner if that is already scheduled. Returns its record."""
    rows = connection.execute(
        f"""update lumen.api_keys
            set revocation_scheduled_at = least(revocation_scheduled_at, now() + %s * interval '1s')
            where key_hash = %s returning {_COLUMNS}""",
        [grace_seconds, key.key_hash],
    )
    return ApiKey(*rows.fetchall()[0])


def rotate(connection: Connection, key: ApiKey, grace_seconds: int) -> tuple[str, ApiKey]:
    """Revokes a key after `grace_seconds`, and returns the text and record of a new one with its owner and settings."""
    with connection.transaction():
        revoke(connection, key, grace_seconds)
        return create(
            connection,
            key.name,
            tier=key.tier,
            rate_limit_per_min=key.rate_limit_per_min,
            scopes=key.scopes,
            expires_at=key.expires_at,
            owner=key.owner,
        )
