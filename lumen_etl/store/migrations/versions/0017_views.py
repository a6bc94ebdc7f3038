"""Creates the table of plugins' views, and the function through which a broken view tells its readers why."""

from alembic import op

revision = "0017"
down_revision = "0016"

SCHEMA = """
create table lumen.views (
    name text primary key,
    declaration jsonb not null
);
comment on table lumen.views is 'The table spec of each view that a plugin declares, with its query.';

create function lumen.fail(reason text) returns setof record language plpgsql stable as $$
begin
    raise invalid_object_definition using message = reason;
end $$;
"""


def upgrade() -> None:
    op.execute(SCHEMA)
