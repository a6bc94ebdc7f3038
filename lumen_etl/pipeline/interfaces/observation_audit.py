"""Checks that what the raw rows show of contracts' code is recorded, since it decides how events are enriched."""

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

_LEDGERS_PER_READ = 250
_UPGRADES = sql.SQL("event_type = 'system' and event_name = 'executable_update'")
_CODE_ENTRIES = sql.SQL("substr(key, 1, 4) in ({}, {})").format(
    tags.LEDGER_KEY_CONTRACT_INSTANCE.to_bytes(4), tags.EXECUTABLE_TAG.to_bytes(4)
)


def unrecorded(connection: Connection, segment: Span) -> Observations:
    """The observations that the segment's rows give, and that `lumen.sightings` or `lumen.versions` lacks."""
    shown = _shown(connection, segment)
    stored = defaultdict(list)
    rows = connection.execute(
        """select subject, first, last, executable, starts_with(subject, 'ref:') or exists
               (select from lumen.versions where contract_id = subject and wasm_hash = executable)
           from lumen.sightings where subject = any(%s) and last >= %s and first <= %s""",
        [list(shown), segment.first << 32, segment.last + 1 << 32],
    )
    for subject, first, last, executable, has_version in rows:
        if has_version or not is_wasm(executable):
            stored[subject].append(Observation(first, last, executable))
    missing = defaultdict(list)
    for subject, observations in shown.items():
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
    return Ranges.of(observation.first >> 32 for own in observations.values() for observation in own)


def restore(connection: Connection, missing: Observations) -> None:
    """Call it under the publish lock. A stored observation that names other code for one of these moments gives way."""
    connection.cursor().executemany(
        "delete from lumen.sightings where subject = %s and %s between first and last and executable <> %s",
        [
            (subject, observation.first, observation.executable)
            for subject, own in missing.items()
            for observation in own
        ],
    )
    connection.execute("update lumen.sightings set is_new = true where subject = any(%s)", [list(missing)])
    contract_versions.record(connection, missing)


def _shown(connection: Connection, segment: Span) -> Observations:
    """Only the two ends of each run of one code, because the ledgers between them may not all be held."""
    shown: Observations = defaultdict(list)
    for span in segment.split(_LEDGERS_PER_READ):
        events, changes = (
            row_audit.sound_rows(connection, spec, sql.SQL("{} and {}").format(Scope(span).condition, condition))
            .sort("ledger", "position")
            .with_columns(wanted=pl.lit(True))
            for spec, condition in ((EVENTS, _UPGRADES), (CHANGES, _CODE_ENTRIES))
        )
        if len(events) or len(changes):
            for subject, runs in observations_in(Batch(span, events, changes)).items():
                for run in runs:
                    shown[subject] += run._replace(last=run.first), Observation(run.last, run.last, run.executable)
    return shown
