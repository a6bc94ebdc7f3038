"""Creates the tables that record which contracts the selectors, such as `factory:C…` and `wasm:any`, have matched."""

from alembic import op

revision = "0015"
down_revision = "0014"

SCHEMA = """
create table lumen.selectors (
    name text collate "C" primary key,
    id uuid not null default gen_random_uuid(),
    size int4 not null default 0,
    surveyed int4multirange not null default '{}',
    searched int4multirange not null default '{}',
    created_at int4
);
comment on table lumen.selectors is 'Each selector, its number of members, and the ledgers read to find them.';

create table lumen.members (
    selector text collate "C" not null,
    number int4 not null,
    contract_id text collate "C" not null,
    unread int4multirange not null,
    primary key (selector, number),
    unique (selector, contract_id)
);
comment on table lumen.members is 'The contracts that each selector has matched, numbered as they were found.';
comment on column lumen.members.unread is 'The ledgers in which a write without this member may have missed its rows.';

create table lumen.activity (
    contract_id text collate "C" primary key,
    ledgers int4multirange not null
);
comment on table lumen.activity is 'Roughly where each contract has rows, in the ledgers surveyed for a WASM selector.';

create table lumen.code_references (
    subject text collate "C" not null,
    executable text collate "C" not null,
    primary key (subject, executable)
);
comment on table lumen.code_references is 'The references to code that surveys saw contracts use, and their targets.';

create function lumen.group_includes(group_key text, other_key text) returns bool language sql stable parallel safe
return case when split_part(group_key, '#', 1) = split_part(other_key, '#', 1)
            then split_part(other_key, '#', 2)::int4 <= split_part(group_key, '#', 2)::int4
            else exists (select from lumen.members
                         where selector = split_part(group_key, '#', 1) collate "C"
                           and contract_id = other_key collate "C" and number <= split_part(group_key, '#', 2)::int4)
       end;

create function lumen.covers(coverage_key text, contract text) returns bool language sql stable parallel safe
return coverage_key in ('*', contract)
       or (strpos(coverage_key, '#') > 0 and lumen.group_includes(coverage_key, contract));
comment on function lumen.covers is 'Whether a contract_id of lumen.coverage stands for this contract.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
