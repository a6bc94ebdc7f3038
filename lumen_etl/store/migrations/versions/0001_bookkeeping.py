"""Creates the bookkeeping tables. `store.schema` creates the tables of rows, from their table specs."""

from alembic import op

revision = "0001"
down_revision = None

SCHEMA = """
create schema lumen_rows;
comment on schema lumen_rows is 'The physical tables behind the views. Query the views.';

create table lumen.identity (
    network_passphrase text not null,
    partition_ledgers int4 not null,
    id uuid not null default gen_random_uuid()
);
create unique index on lumen.identity ((true));

create table lumen.progress (
    last_ledger int4,
    chain_tip int4,
    advanced_at timestamptz,
    follower_next int4,
    retention_floor int4 not null default 0,
    revision int8 not null default 0,
    events_stored int8 not null default 0,
    events_ingested int8 not null default 0,
    errors int8 not null default 0
);
insert into lumen.progress default values;

create table lumen.tables (
    name text primary key,
    declaration jsonb not null
);

create table lumen.ledgers (
    closed_at timestamptz not null,
    sequence int4 primary key,
    protocol int4,
    hash bytea,
    previous_hash bytea
);
create index on lumen.ledgers (closed_at, sequence);

create table lumen.wanted (
    table_name text not null,
    contract_id text collate "C" not null,
    ledgers int4multirange not null,
    primary key (table_name, contract_id)
);
comment on table lumen.wanted is 'The ledgers asked for, of each raw table. The contract * is every contract.';

create table lumen.skipped (
    table_name text primary key,
    ledgers int4multirange not null
);
comment on table lumen.skipped is 'Gaps that the operator gave up on.';

create table lumen.coverage (
    table_name text not null,
    contract_id text collate "C" not null,
    version text not null,
    source text not null,
    ledgers int4multirange not null,
    primary key (table_name, contract_id, version, source)
);
comment on table lumen.coverage is 'The ledgers that each table holds. The contract * is every contract.';

create table lumen.rewinds (
    id int8 generated always as identity primary key,
    table_name text not null,
    ledger int4 not null,
    recorded_at timestamptz not null default now()
);
comment on table lumen.rewinds is 'Each time that covered rows changed, and the first ledger that differed.';

create table lumen.summaries (
    table_name text collate "C" not null,
    contract_id text collate "C" not null,
    segment int4 not null,
    first_ledger int4 not null,
    last_ledger int4 not null,
    row_count int8 not null,
    digest int8 not null,
    primary key (table_name, contract_id, segment)
);
create index on lumen.summaries (table_name, segment);

create table lumen.contracts (
    contract_id text collate "C" primary key,
    event_count int8 not null,
    first_seen_ledger int4 not null,
    last_seen_ledger int4 not null
);

create table lumen.locators (
    lookup text collate "C" not null,
    bucket int4 not null,
    segment int4 not null,
    fingerprints int4[] not null,
    entries bytea not null
);
create index on lumen.locators (lookup, bucket, segment);
-- Hashes do not compress, and a search should read fingerprints without fetching entries.
alter table lumen.locators alter entries set storage external;
"""


def upgrade() -> None:
    op.execute(SCHEMA)
