"""Adds the followed contracts, and the requests of runs that may still be canceled."""

from alembic import op

revision = "0011"
down_revision = "0010"

SCHEMA = """
alter table lumen.progress add followed_contracts text[];
comment on column lumen.progress.followed_contracts is
    'The contracts that the follower was last started with. Empty is every contract, and null is not recorded.';

create table lumen.requests (
    run_id text not null,
    table_name text not null,
    contract_id text collate "C" not null,
    ledgers int4multirange not null,
    id int8 generated always as identity primary key
);
comment on table lumen.requests is 'What each unfinished Dagster run added to lumen.wanted, which canceling it undoes.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
