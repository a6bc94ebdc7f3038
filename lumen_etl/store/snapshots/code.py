"""Stores what a snapshot shows of contracts' code, a little at a time so that no writer waits long.

An *interface* is the spec in a WASM module. An *observation* says that a *subject*, which is a contract or a reference
to code, had an executable for some time. These are facts of the chain, so they need not wait for the snapshot's tables.
"""

from collections.abc import Sequence

import polars as pl

from lumen_etl.contracts.spec import Code
from lumen_etl.contracts.timeline import ASSET, UNKNOWN, Observation, end_of
from lumen_etl.store.interfaces import contract_versions, specs
from lumen_etl.store.interfaces.enrichment_rewinds import publishing_interfaces
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.publishing import publishing

_CODES_PER_STEP = 50
_NEW_SUBJECTS_PER_STEP = 2_000
_KNOWN_SUBJECTS_PER_STEP = 200

# Does the work of `contract_versions.record` for the usual contract, of which nothing is stored yet. It selects the
# other subjects.
_RECORD_NEW_CONTRACTS = """
with given as materialized (
    select *, starts_with(subject, 'ref:') or starts_with(executable, 'ref:')
              or (select true from lumen.sightings where sightings.subject = listed.subject limit 1) is not null
              or (select true from lumen.contracts where contract_id = subject) is not null as is_known
    from unnest(%(subjects)b::text[], %(firsts)b::int8[], %(executables)b::text[])
         as listed (subject, first, executable)),
observed as (insert into lumen.sightings select subject, first, %(last)s, executable, null, false from given
             where not is_known),
numbered as (insert into lumen.versions select subject, 1, executable, first, first from given
             where not is_known and executable <> all(%(not_wasm)s) returning wasm_hash),
queued as (insert into lumen.specs (wasm_hash) select distinct wasm_hash from numbered on conflict do nothing)
select subject, first, executable from given where is_known"""


def record_codes(connection: Connection, codes: Sequence[Code]) -> None:
    for start in range(0, len(codes), _CODES_PER_STEP):
        step = codes[start : start + _CODES_PER_STEP]
        with publishing_interfaces(connection, {}, step):
            specs.record_specs(connection, step)


def record_executables(connection: Connection, executables: pl.DataFrame, checkpoint: int) -> None:
    """Records that each `subject` in the frame had its `executable` from the end of its `ledger` to the checkpoint."""
    last = end_of(checkpoint)
    for step in executables.sort("subject").iter_slices(_NEW_SUBJECTS_PER_STEP):
        parameters = {
            "subjects": step["subject"].to_list(),
            "firsts": list(map(end_of, step["ledger"])),
            "executables": step["executable"].to_list(),
            "last": last,
            "not_wasm": [ASSET, UNKNOWN],
        }
        with publishing(connection):
            known = connection.execute(_RECORD_NEW_CONTRACTS, parameters).fetchall()
        for start in range(0, len(known), _KNOWN_SUBJECTS_PER_STEP):
            observations = {
                subject: [Observation(first, last, executable)]
                for subject, first, executable in known[start : start + _KNOWN_SUBJECTS_PER_STEP]
            }
            with publishing_interfaces(connection, observations, []):
                contract_versions.record(connection, observations)
