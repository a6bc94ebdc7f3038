"""API keys, which are stored only as hashes."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID

from lumen_etl.store.postgres.database import Connection

Scope = Literal["read", "rpc", "webhooks", "admin"]
USUAL_SCOPES: tuple[Scope, ...] = ("read", "rpc", "webhooks")
DEFAULT_RATE_LIMIT = 60
PREFIX_DIGITS = 12
_COLUMNS = """key_hash, owner, name, tier, rate_limit_per_min, scopes, expires_at, created_at, last_used_at,
              coalesce(revocation_scheduled_at <= now(), false), revocation_scheduled_at"""
USABLE = "coalesce(least(revocation_scheduled_at, expires_at) > now(), true)"
HAS_A_KEY = f"owner in (select owner from lumen.api_keys where {USABLE})"  # A condition on subscriptions.


class ApiKey(NamedTuple):
    key_hash: str
    owner: UUID
    name: str
    tier: str
    rate_limit_per_min: int
    scopes: list[Scope]
    expires_at: datetime | None
    created_at: datetime
    last_used_at: datetime | None
    revoked: bool
    revocation_scheduled_at: datetime | None

    def shown(self) -> dict[str, Any]:
        fields = self._asdict()
        del fields["owner"]
        return {"key_hash_prefix": fields.pop("key_hash")[:PREFIX_DIGITS], **fields}

    def allows(self, scope: Scope) -> bool:
        return scope in self.scopes or "admin" in self.scopes


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def create(
    connection: Connection,
    name: str,
    *,
    tier: str = "free",
    rate_limit_per_min: int = DEFAULT_RATE_LIMIT,
    scopes: Sequence[Scope] = USUAL_SCOPES,
    expires_at: datetime | None = None,
    owner: UUID | None = None,
) -> tuple[str, ApiKey]:
    """The key itself, which cannot be had again, and its record."""
    text = "lqk_" + secrets.token_hex(32)
    rows = connection.execute(
        f"""insert into lumen.api_keys (key_hash, owner, name, tier, rate_limit_per_min, scopes, expires_at)
            values (%s, coalesce(%s, gen_random_uuid()), %s, %s, %s, %s, %s) returning {_COLUMNS}""",
        [hashed(text), owner, name, tier, rate_limit_per_min, list(scopes), expires_at],
    )
    return text, ApiKey(*rows.fetchall()[0])


def use(connection: Connection, key_hash: str) -> ApiKey | None:
    """The key, if it works now."""
    query = f"select {_COLUMNS} from lumen.api_keys where key_hash = %s and {USABLE}"
    if row := connection.execute(query, [key_hash]).fetchone():
        connection.execute(
            """update lumen.api_keys set last_used_at = now()
               where key_hash = %s and coalesce(last_used_at < now() - interval '1 minute', true)""",
            [key_hash],
        )
    return ApiKey(*row) if row else None


def listed(connection: Connection, *, only_usable: bool = False) -> list[ApiKey]:
    query = f"select {_COLUMNS} from lumen.api_keys where not %s or {USABLE} order by created_at desc, key_hash"
    return [ApiKey(*row) for row in connection.execute(query, [only_usable])]


def find(connection: Connection, prefix: str) -> ApiKey | None:
    """By `key_hash_prefix`, or more of the hash."""
    found = [
        key for key in listed(connection) if len(prefix) >= PREFIX_DIGITS and key.key_hash.startswith(prefix.lower())
    ]
    return found[0] if len(found) == 1 else None


def revoke(connection: Connection, key: ApiKey, grace_seconds: int = 0) -> ApiKey:
    rows = connection.execute(
        f"""update lumen.api_keys
            set revocation_scheduled_at = least(revocation_scheduled_at, now() + %s * interval '1s')
            where key_hash = %s returning {_COLUMNS}""",
        [grace_seconds, key.key_hash],
    )
    return ApiKey(*rows.fetchall()[0])


def rotate(connection: Connection, key: ApiKey, grace_seconds: int) -> tuple[str, ApiKey]:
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
