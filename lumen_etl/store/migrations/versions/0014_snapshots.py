"""Creates the tables that record snapshots, and that keep the seeds which other rows have displaced."""

from alembic import op

revision = "0014"
down_revision = "0013"

SCHEMA = """
create sequence lumen.snapshot_ids;

create table lumen.snapshots (
    table_name text not null references lumen.tables on delete cascade,
    contract_id text collate "C" not null,
    id int8 not null,
    ledger int4 not null,
    version text not null,
    seeding text not null,
    is_loaded bool not null,
    primary key (table_name, contract_id)
);
comment on table lumen.snapshots is 'The checkpoint that each latest table was seeded from, for a contract or for *.';

create table lumen.displaced_seeds (
    table_name text not null references lumen.tables on delete cascade,
    snapshot_id int8 not null,
    key_digest bytea not null,
    ledger int4 not null,
    seed jsonb not null,
    primary key (table_name, snapshot_id, key_digest, ledger)
);
comment on table lumen.displaced_seeds is 'Rows from a snapshot whose key has a newer row in the latest table.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
