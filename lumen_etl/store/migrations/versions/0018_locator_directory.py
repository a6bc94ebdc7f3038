"""Creates the directory of the locators, and the counts of writes that say which segments it is true of."""

from alembic import op

revision = "0018"
down_revision = "0017"

SCHEMA = """
create table lumen.locator_directory (
    lookup text collate "C",
    slot int4,
    first_segment int4,
    fingerprints int4[] not null,
    primary key (lookup, slot, first_segment)
);
alter table lumen.locator_directory alter fingerprints set storage main;
comment on table lumen.locator_directory is 'The fingerprints of the locators of each group of 64 segments, by slot.';

create table lumen.locator_writes (
    lookup text collate "C",
    segment int4,
    writes int8 not null,
    listed_writes int8,
    primary key (lookup, segment)
);
comment on table lumen.locator_writes is 'How many writes have added locators, and how many the directory lists.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
