"""Notes which storage changes are in their node's order, and gives the locators of topics a checksum."""

from alembic import op

revision = "0006"
down_revision = "0005"

SCHEMA = """
create table lumen.unsorted_changes (ledgers int4multirange not null);
comment on table lumen.unsorted_changes is
    'Ledgers whose storage changes were numbered in the order of the node that gave them. They keep those ids.';
insert into lumen.unsorted_changes
select coalesce(range_agg(ledgers), '{}') from lumen.coverage where table_name = 'storage_changes';

create table lumen.locator_checksums (
    segment int4 primary key,
    total numeric
);
comment on table lumen.locator_checksums is
    'The sum of the locator entries that were written for events.topics. Null where that is not known.';
insert into lumen.locator_checksums select distinct segment from lumen.summaries where table_name = 'events';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
