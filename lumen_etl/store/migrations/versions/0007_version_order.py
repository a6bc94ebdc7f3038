"""Numbers each contract's versions by ledger. They were numbered in the order in which they were found."""

from alembic import op

revision = "0007"
down_revision = "0006"

# The new numbers are first stored as negatives, because the primary key is checked row by row.
SCHEMA = """
update lumen.versions as held set version = -ordered.place
from (select contract_id, version, row_number() over (partition by contract_id order by seen, version) as place
      from lumen.versions) as ordered
where (held.contract_id, held.version) = (ordered.contract_id, ordered.version) and held.version <> ordered.place;
update lumen.versions set version = -version where version < 0;
comment on table lumen.versions is 'Each WASM that a contract has had, numbered by ledger. seen >> 32 is the ledger.';
"""


def upgrade() -> None:
    op.execute(SCHEMA)
