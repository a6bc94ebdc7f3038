"""Creates the tables that retention needs in order to drop deleted keys from latest tables."""

from alembic import op

revision = "0010"
down_revision = "0009"

SCHEMA = """
create table lumen.tombstone_sweeps (
    table_name text primary key references lumen.tables on delete cascade,
    key text[] not null,
    deleted_when jsonb not null,
    next_ledger int4 not null default 0,
    lives int4range not null default 'empty'
);
comment on table lumen.tombstone_sweeps is
    'How far retention has dropped the deleted keys of a latest table, and the ledgers in which they lived.';

create table lumen.first_rows (
    table_name text not null references lumen.tombstone_sweeps on delete cascade,
    key_digest bytea not null,
    ledger int4 not null,
    is_creation bool not null,
    primary key (table_name, key_digest)
);
comment on table lumen.first_rows is 'For each key of such a table, the earliest row that retention has pruned.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
