"""Creates the tables in which webhooks of the kind `expiry` keep their place."""

from alembic import op

revision = "0013"
down_revision = "0012"

SCHEMA = """
create table lumen.expiry_checks (
    subscription_id uuid primary key references lumen.subscriptions on delete cascade,
    checked_ledger int4
) with (fillfactor = 50);
comment on table lumen.expiry_checks is 'The newest ledger at which each expiry subscription was checked.';

create table lumen.expiry_warnings (
    subscription_id uuid not null references lumen.subscriptions on delete cascade,
    live_until_ledger int8 not null,
    ledger_key_hash text collate "C" not null,
    primary key (subscription_id, live_until_ledger, ledger_key_hash)
);
comment on table lumen.expiry_warnings is 'The lifetimes that a subscription has been warned of, until they end.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
