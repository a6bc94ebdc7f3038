"""Records the schema of the views, and gives a replica identity to the tables that have no primary key."""

from alembic import op

revision = "0008"
down_revision = "0007"

# Segments are left to `store.schema.replication`, because one transaction cannot lock them all.
SCHEMA = """
create table lumen.view_schema (name text primary key);
create unique index on lumen.view_schema ((true));
comment on table lumen.view_schema is 'The schema that holds the views. Change it with DATABASE_SCHEMA.';
insert into lumen.view_schema values ('public');

do $$
declare keyless regclass;
begin
    for keyless in
        select oid from pg_class
        where relnamespace in ('lumen'::regnamespace, 'lumen_rows'::regnamespace) and relkind in ('r', 'p')
          and not relispartition and not exists (select from pg_index where indrelid = pg_class.oid and indisprimary)
    loop
        execute 'alter table ' || keyless::text || ' replica identity full';
    end loop;
end $$;
"""


def upgrade() -> None:
    op.execute(SCHEMA)
