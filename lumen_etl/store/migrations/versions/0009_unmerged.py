"""Creates the queue of ledgers that latest tables have yet to merge."""

from alembic import op

revision = "0009"
down_revision = "0008"

SCHEMA = """
create table lumen.unmerged (
    id int8 generated always as identity primary key,
    table_name text not null,
    first_ledger int4 not null,
    last_ledger int4 not null,
    contract_ids text[] not null,
    rewinds_lookups bool not null
);
create index on lumen.unmerged (table_name, last_ledger);
comment on table lumen.unmerged is
    'Ledgers that an append table holds and its latest table, table_name, has yet to merge. No contracts means all.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
