"""Creates the tables of contracts' code and interfaces.

`lumen.sightings` holds observations, which are the places where a contract's code was seen. This fills it from the
events and storage changes that are already stored.
"""

from itertools import groupby
from typing import Any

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
insert into lumen.instances (contract_id, has_events) select contract_id, true from lumen.contracts;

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

# Each query selects the contract, the operation, an event's index, and the code before and after. Code that is given
# by a reference is selected as an empty string, which means unknown.
_MOMENT = "contract_id, (ledger::int8 << 32) | (position >> 31)"
_IN_TOPIC = """case decoded_topics::jsonb -> {0} ->> 0 when 'StellarAsset' then 'asset'
               when 'Wasm' then substr(decoded_topics::jsonb -> {0} ->> 1, 3) else '' end"""
_IN_INSTANCE = "case get_byte(value, 7) when 0 then encode(substr(value, 9, 32), 'hex') when 1 then 'asset' else '' end"
_QUERIES = {
    "events": f"""select {_MOMENT}, position & 2147483647, {_IN_TOPIC.format(1)}, {_IN_TOPIC.format(2)}
                  from {{}} where event_type = 'system' and event_name = 'executable_update' order by 1, 2, 3""",
    "storage_changes": f"""select {_MOMENT}, null, case change_type when 'created' then {_IN_INSTANCE} end,
                                  {_IN_INSTANCE}
                           from {{}} where key = '\\x00000014' and value is not null order by 1, 2""",
}


def upgrade() -> None:
    op.execute(SCHEMA)
    connection: Any = op.get_bind().connection.driver_connection
    segments = connection.execute(
        """select relname::text from pg_class where relnamespace = 'lumen_rows'::regnamespace and relispartition
           and relkind = 'r' and split_part(relname, '$', 1) = any(%s) order by 1""",
        [list(_QUERIES)],
    ).fetchall()
    upgrades = set()
    # Segments of events sort first. Where an operation has an upgrade event, its storage changes are then ignored.
    for (name,) in segments:
        with connection.transaction(force_rollback=True):  # Rolling back frees the segment's lock.
            rows = connection.execute(_QUERIES[name.split("$")[0]].format(f'lumen_rows."{name}"')).fetchall()
        sightings = []
        for (contract, moment), group in groupby(rows, lambda row: row[:2]):
            first, *others = group
            last = (first, *others)[-1]
            if (contract, moment) not in upgrades:
                sightings += [(contract, moment, first[3], None)] * (first[3] is not None)
                sightings += [(contract, moment + 1, last[4], last[2])]
            if last[2] is not None:
                upgrades.add((contract, moment))
        connection.cursor().executemany(
            "insert into lumen.sightings values (%s, %s, %s, %s, %s) on conflict do nothing",
            [(contract, moment, moment, executable, index) for contract, moment, executable, index in sightings],
        )
