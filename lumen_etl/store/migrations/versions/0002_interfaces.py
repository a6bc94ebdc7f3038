"""Creates the tables of contracts' code and interfaces.

`lumen.sightings` holds observations, which are the places where a contract's code was seen.
"""

from alembic import op

revision = "0002"
down_revision = "0001"

SCHEMA = """
create table lumen.sightings (
    subject text collate "C" not null,
    first int8 not null,
    last int8 not null,
    executable text collate "C" not null,
    upgrade_index int4,
    is_new bool not null default true,
    primary key (subject, first, last)
);
create index on lumen.sightings (subject) where is_new;
create index on lumen.sightings (executable) where starts_with(executable, 'ref:');
comment on table lumen.sightings is 'The code that a contract was seen to have, between two operations.';

create table lumen.versions (
    contract_id text collate "C" not null,
    version int4 not null,
    wasm_hash text collate "C" not null,
    anchor int8 not null,
    seen int8 not null,
    observed_at timestamptz not null default now(),
    primary key (contract_id, version)
);
comment on table lumen.versions is 'Each WASM that a contract has had. Order by seen; seen >> 32 is the ledger.';

create table lumen.specs (
    wasm_hash text collate "C" primary key,
    section bytea,
    interface text,
    problem text,
    fetched_at timestamptz,
    due_at timestamptz default now(),
    attempts int4 not null default 0
);
create index on lumen.specs (due_at) where due_at is not null;

create table lumen.instances (
    contract_id text collate "C" primary key,
    has_events bool not null default false,
    modified_ledger int4,
    read_ledger int4,
    plugin_rows text,
    read_at timestamptz,
    due_at timestamptz default now(),
    attempts int4 not null default 0
);
create index on lumen.instances (due_at) where due_at is not null;
comment on table lumen.instances is 'Instance entries read from RPC, and those waiting to be.';

create table lumen.pruned (
    table_name text not null,
    contract_id text collate "C" not null,
    ledgers int4multirange not null,
    primary key (table_name, contract_id)
);
comment on table lumen.pruned is 'Coverage that retention has dropped. Latest tables still reflect it.';

create table lumen.counters (
    name text primary key,
    value int8 not null
);
"""


def upgrade() -> None:
    op.execute(SCHEMA)
