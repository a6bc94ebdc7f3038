"""Creates the table of each contract's total in a latest table, and the trigger function that keeps it current."""

from alembic import op

revision = "0016"
down_revision = "0015"

SCHEMA = """
create table lumen.contract_totals (
    relation regclass not null,
    contract_id text collate "C" not null,
    nonzero_rows int8 not null,
    total numeric not null,
    primary key (relation, contract_id)
) with (fillfactor = 70);
comment on table lumen.contract_totals is
    'The sum of one column of a latest table, by contract. The contract * marks a table whose sums are complete.';

create function lumen.update_contract_totals() returns trigger language plpgsql as $$
declare
    added text = format('select contract_id, 1 as sign, %I as value from new_rows', tg_argv[0]);
    removed text = format('select contract_id, -1 as sign, %I as value from old_rows', tg_argv[0]);
begin
    if tg_op = 'TRUNCATE' then
        delete from lumen.contract_totals where relation = tg_relid::regclass and contract_id <> '*';
        return null;
    end if;
    -- Writers that have no key in common share the table's lock, and would deadlock on their contracts' totals.
    perform pg_advisory_xact_lock(hashtext('lumen.contract_totals'), tg_relid::int4);
    execute format(
        'insert into lumen.contract_totals as stored
         select $1, contract_id, sum(sign), sum(sign * value::numeric) from (%s) as changed where value <> 0
         group by contract_id having sum(sign) <> 0 or sum(sign * value::numeric) <> 0
         on conflict (relation, contract_id) do update
         set nonzero_rows = stored.nonzero_rows + excluded.nonzero_rows, total = stored.total + excluded.total',
        case tg_op when 'INSERT' then added when 'DELETE' then removed else added || ' union all ' || removed end
    ) using tg_relid;
    return null;
end $$;
"""


def upgrade() -> None:
    op.execute(SCHEMA)
