"""Adds what retention needs in order to wait for subscriptions and to keep gaps, and records each skip once."""

from alembic import op

revision = "0005"
down_revision = "0004"

SCHEMA = """
alter table lumen.progress add prunings int8 not null default 0;
alter table lumen.subscription_cursors add overtaken_at timestamptz;
comment on column lumen.subscription_cursors.overtaken_at is 'Since when retention has been waiting for it.';
comment on table lumen.rewinds is
    'Each time that rows changed, or arrived late, in ledgers that a reader may have passed.';

-- A raw table's skips stand for those of the tables built from it.
update lumen.skipped as own set ledgers = own.ledgers - raw.ledgers
from lumen.tables, lumen.skipped as raw
where name = own.table_name and name <> raw.table_name
  and raw.table_name = case when declaration['needs_state']::bool then 'storage_changes' else 'events' end;
delete from lumen.skipped where isempty(ledgers);
"""


def upgrade() -> None:
    op.execute(SCHEMA)
