"""Records the last ledger and the contracts of each rewind, and creates the tables of signing keys and webhooks."""

from alembic import op

revision = "0004"
down_revision = "0003"

SCHEMA = """
alter table lumen.rewinds add last_ledger int4 not null default 2147483646, add contract_ids text[];
alter table lumen.progress add followed_from int4;

create table lumen.signing_keys (
    public_key text primary key,
    first_used_at timestamptz not null default now()
);
comment on table lumen.signing_keys is 'The keys that clients are told to trust. Delete a row to withdraw one.';

create table lumen.subscriptions (
    id uuid primary key default gen_random_uuid(),
    owner uuid not null,
    terms jsonb not null,
    active bool not null default true,
    secret bytea not null,
    previous_secret bytea,
    previous_secret_valid_until timestamptz,
    failures int4 not null default 0,
    auto_disabled_at timestamptz,
    auto_disabled_reason text,
    created_at timestamptz not null default clock_timestamp()
);
create index on lumen.subscriptions (owner);

create table lumen.subscription_cursors (
    id int8 generated always as identity primary key,
    subscription_id uuid not null references lumen.subscriptions on delete cascade,
    cursor text,
    to_ledger int4
) with (fillfactor = 50);
create index on lumen.subscription_cursors (subscription_id);
comment on table lumen.subscription_cursors is
    'A subscription has one without to_ledger, which is null until there are live ledgers, and one for each replay.';

create table lumen.deliveries (
    id int8 generated always as identity primary key,
    subscription_id uuid not null references lumen.subscriptions on delete cascade,
    event text not null,
    body bytea not null,
    status text not null default 'pending',
    attempts int4 not null default 0,
    due_at timestamptz not null default now(),
    last_error text,
    delivered_at timestamptz,
    created_at timestamptz not null default now()
);
create index on lumen.deliveries (subscription_id, id);
create index on lumen.deliveries (subscription_id, due_at, id) where status = 'pending';
create index on lumen.deliveries (due_at) where status <> 'pending';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
