"""Checks that the observations in the stored raw rows are recorded, and records those that are not.

An observation is a place where a contract's code was seen, and decides which interface describes the contract's events.
Its subject is a contract, or a reference to code that another contract names. Its bounds are moments: numbers for the
start of an operation, whose high 32 bits are the ledger. The table `lumen.sightings` stores observations.
"""

from collections import defaultdict

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.contracts.timeline import UNKNOWN, Observation, is_wasm
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.interfaces.observations import observations_in
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.xdr import tags

Observations = dict[str, list[Observation]]
"""The keys are subjects."""

_LEDGERS_PER_READ = 250
_UPGRADES = sql.SQL("event_type = 'system' and event_name = 'executable_update'")
_CODE_ENTRIES = sql.SQL("substr(key, 1, 4) in ({}, {})").format(
    tags.LEDGER_KEY_CONTRACT_INSTANCE.to_bytes(4), tags.EXECUTABLE_TAG.to_bytes(4)
)


def unrecorded(connection: Connection, segment: Span) -> Observations:
    """Returns the observations in the segment's rows that `lumen.sightings` or `lumen.versions` lacks."""
    in_rows = _read_from_rows(connection, segment)
    stored = defaultdict(list)
    rows = connection.execute(
        """select subject, first, last, executable, starts_with(subject, 'ref:') or exists
               (select from lumen.versions where contract_id = subject and wasm_hash = executable)
           from lumen.sightings where subject = any(%s) and last >= %s and first <= %s""",
        [list(in_rows), segment.first << 32, segment.last + 1 << 32],
    )
    for subject, first, last, executable, has_version in rows:
        # An observation of a WASM counts only if the contract also has a version for that code.
        if has_version or not is_wasm(executable):
            stored[subject].append(Observation(first, last, executable))
    missing = defaultdict(list)
    for subject, observations in in_rows.items():
        # A moment holds one observation, so where the rows give several codes for it, any of them will do.
        accepted: dict[int, set[str]] = defaultdict(lambda: {UNKNOWN})
        for observation in observations:
            accepted[observation.first].add(observation.executable)
        for observation in observations:
            moment = observation.first
            if not any(s.first <= moment <= s.last and s.executable in accepted[moment] for s in stored[subject]):
                missing[subject].append(observation)
    return missing


def ledgers_of(observations: Observations) -> Ranges:
    """Returns the ledgers in which these observations start."""
    return Ranges.of(observation.first >> 32 for of_subject in observations.values() for observation in of_subject)


def restore(connection: Connection, missing: Observations) -> None:
    """Records the missing observations, and deletes any stored one that names other code at one of their moments.

    The caller must hold the publish lock.
    """
    connection.cursor().executemany(
        "delete from lumen.sightings where subject = %s and %s between first and last and executable <> %s",
        [
            (subject, observation.first, observation.executable)
            for subject, of_subject in missing.items()
            for observation in of_subject
        ],
    )
    connection.execute("update lumen.sightings set is_new = true where subject = any(%s)", [list(missing)])
    contract_versions.record(connection, missing)


def _read_from_rows(connection: Connection, segment: Span) -> Observations:
    """Returns the observations in the segment's undamaged raw rows, each of a single moment.

    A run of one code gives only its two ends, because the ledgers between them may not all be stored.
    """
    in_rows: Observations = defaultdict(list)
    for span in segment.split(_LEDGERS_PER_READ):
        events, changes = (
            row_audit.intact_rows(connection, spec, sql.SQL("{} and {}").format(Scope(span).condition, condition))
            .sort("ledger", "position")
            .with_columns(wanted=pl.lit(True))
            for spec, condition in ((EVENTS, _UPGRADES), (CHANGES, _CODE_ENTRIES))
        )
        if len(events) or len(changes):
            for subject, runs in observations_in(Batch(span, events, changes)).items():
                for run in runs:
                    in_rows[subject] += run._replace(last=run.first), Observation(run.last, run.last, run.executable)
    return in_rows
