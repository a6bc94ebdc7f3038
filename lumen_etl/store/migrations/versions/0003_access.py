"""Creates the tables of API keys and rate limits."""

from alembic import op

revision = "0003"
down_revision = "0002"

SCHEMA = """
create table lumen.api_keys (
    key_hash text collate "C" primary key,
    owner uuid not null default gen_random_uuid(),
    name text not null,
    tier text not null,
    rate_limit_per_min int4 not null,
    scopes text[] not null,
    expires_at timestamptz,
    created_at timestamptz not null default now(),
    last_used_at timestamptz,
    revocation_scheduled_at timestamptz
);
comment on column lumen.api_keys.owner is 'Stays the same when a key is rotated.';

create unlogged table lumen.buckets (
    name text collate "C" primary key,
    tokens float8 not null,
    counted_at timestamptz not null
) with (fillfactor = 50);
"""


def upgrade() -> None:
    op.execute(SCHEMA)
