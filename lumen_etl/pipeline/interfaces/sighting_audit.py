"""Checks that what the raw rows show of contracts' code is recorded, since it decides how events are enriched."""

from collections import defaultdict

import polars as pl
from psycopg import sql

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.contracts.timeline import UNKNOWN, Sighting, is_wasm
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.interfaces.sightings import sightings_in
from lumen_etl.store.audit import row_audit
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.interfaces import contract_versions
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import CHANGES, EVENTS
from lumen_etl.xdr import tags

Sightings = dict[str, list[Sighting]]

_LEDGERS_PER_READ = 250
_UPGRADES = sql.SQL("event_type = 'system' and event_name = 'executable_update'")
_CODE_ENTRIES = sql.SQL("substr(key, 1, 4) in ({}, {})").format(
    tags.LEDGER_KEY_CONTRACT_INSTANCE.to_bytes(4), tags.EXECUTABLE_TAG.to_bytes(4)
)


def unrecorded(connection: Connection, segment: Span) -> Sightings:
    """The sightings that the segment's rows give, and that `lumen.sightings` or `lumen.versions` lacks."""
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
            stored[subject].append(Sighting(first, last, executable))
    missing = defaultdict(list)
    for subject, sightings in shown.items():
        # A moment holds one sighting, so where the rows give several codes for it, any of them will do.
        accepted: dict[int, set[str]] = defaultdict(lambda: {UNKNOWN})
        for sighting in sightings:
            accepted[sighting.first].add(sighting.executable)
        for sighting in sightings:
            moment = sighting.first
            if not any(s.first <= moment <= s.last and s.executable in accepted[moment] for s in stored[subject]):
                missing[subject].append(sighting)
    return missing


def ledgers_of(sightings: Sightings) -> Ranges:
    return Ranges.of(sighting.first >> 32 for own in sightings.values() for sighting in own)


def restore(connection: Connection, missing: Sightings) -> None:
    """Call it under the publish lock. A stored sighting that names other code for one of these moments gives way."""
    connection.cursor().executemany(
        "delete from lumen.sightings where subject = %s and %s between first and last and executable <> %s",
        [(subject, sighting.first, sighting.executable) for subject, own in missing.items() for sighting in own],
    )
    connection.execute("update lumen.sightings set is_new = true where subject = any(%s)", [list(missing)])
    contract_versions.record(connection, missing)


def _shown(connection: Connection, segment: Span) -> Sightings:
    """Only the two ends of each run of one code, because the ledgers between them may not all be held."""
    shown: Sightings = defaultdict(list)
    for span in segment.split(_LEDGERS_PER_READ):
        events, changes = (
            row_audit.sound_rows(connection, spec, sql.SQL("{} and {}").format(Scope(span).condition, condition))
            .sort("ledger", "position")
            .with_columns(wanted=pl.lit(True))
            for spec, condition in ((EVENTS, _UPGRADES), (CHANGES, _CODE_ENTRIES))
        )
        if len(events) or len(changes):
            for subject, runs in sightings_in(Batch(span, events, changes)).items():
                for run in runs:
                    shown[subject] += run._replace(last=run.first), Sighting(run.last, run.last, run.executable)
    return shown
