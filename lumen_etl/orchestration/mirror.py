"""Makes the partitions and checks that Dagster shows agree with the database's coverage.

Dagster knows only what its runs report. Coverage also changes without a run: the follower completes partitions, a new
version of a plugin makes them stale, a new filter leaves them incomplete, and a crash loses Dagster's last records.
`contents` defines a complete partition. The mirror keeps these rules:

- A partition is green if it is complete.
- It is red only if its last run failed and it still has a gap. Any other partition is missing.
- A partly filled partition at the edge of the stored ledgers has an observation that says what it holds.
- Once a table has been rebuilt, each partition's newest materialization is of the table's current version.
- The latest result of a `no_gaps` check is true of the table as it is now.
"""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile

import dagster as dg

from lumen_etl.chain.ranges import Ranges
from lumen_etl.orchestration import internals, partitions
from lumen_etl.orchestration.checks import NO_GAPS, Check, checks_of
from lumen_etl.orchestration.contents import PartitionContents, complete_ledgers, metadata_of_complete, summary_of
from lumen_etl.orchestration.graph import asset_tables, upstream_of
from lumen_etl.orchestration.locks import DagsterLock, locked_connection
from lumen_etl.orchestration.names import Names
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.store.coverage.followed import read_followed_contracts
from lumen_etl.store.coverage.progress import read_progress
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.tables import EVENTS, TableSpec
from lumen_etl.store.schema.view_declarations import declared_with_views

_OBSERVED_PARTITIONS = 4  # Of each table, newest first.
_OBSERVE_EVERY_SECS = 30
_DATA_VERSION_TAG = "dagster/data_version"
_CODE_VERSION_TAG = "dagster/code_version"
_EDGES_NOTE, _VERSION_NOTE = "lumen/partly_filled/", "lumen/reported_version/"
_EVENTS_PER_PAGE = 1000
_REPORTED_ONE_BY_ONE, _REPORTED_AT_ONCE = 20, 500

# Reading a check's result for every partition is slow. So this holds, for each check whose results were all true, the
# time of its newest result, the partitions with gaps and those with a run. It is read again when one of them changes.
_found_correct: dict[dg.AssetCheckKey, tuple[datetime | None, set[str], set[str]]] = {}


def mirror(instance: dg.DagsterInstance, names: Names, pipeline: Pipeline, time_limit_secs: float = math.inf) -> None:
    """Lists the partitions that have ledgers, and corrects every table's partitions and checks.

    Green that is wrong is always taken away. Reporting an event takes milliseconds for each table and partition, so
    what is not reported within the time limit is left for the next call.
    """
    deadline = time.monotonic() + time_limit_secs
    with locked_connection(pipeline.database, DagsterLock.MIRROR) as connection:
        _list_partitions(instance, names, pipeline, connection)
        cache = internals.PartitionStatusCache(instance, names.partitions_def)
        specs = _shown_tables(instance, names, pipeline, connection)
        assets = [names.asset_key(spec.name).to_user_string() for spec in specs]
        notes = internals.read_notes(
            instance, {kind + asset for kind in (_EDGES_NOTE, _VERSION_NOTE) for asset in assets}
        )
        for spec in specs:
            table = _TableMirror.read(instance, names, pipeline, connection, spec, cache)
            table.clear_wrong_states()
            table.report_complete_partitions(deadline)
            table.report_filled_edges(notes, deadline)
            table.report_rebuilt_partitions(notes, deadline)
            table.correct_checks(deadline)
            table.observe_edges(deadline)


def mirror_run(
    instance: dg.DagsterInstance,
    names: Names,
    pipeline: Pipeline,
    key: str,
    selected: Iterable[TableSpec],
    also_written: Iterable[TableSpec],
) -> None:
    """Corrects one partition as its run ends: for the selected tables, and for the others that the run wrote."""
    with locked_connection(pipeline.database, DagsterLock.MIRROR) as connection:
        cache = internals.PartitionStatusCache(instance, names.partitions_def)
        for spec in selected:
            _TableMirror.read(instance, names, pipeline, connection, spec, cache).clear_wrong_states()
        for spec in also_written:
            table = _TableMirror.read(instance, names, pipeline, connection, spec, cache)
            if key in table.complete:
                table.report_materialization(key)


def _list_partitions(instance: dg.DagsterInstance, names: Names, pipeline: Pipeline, connection: Connection) -> None:
    """Lists the partitions with wanted or stored ledgers and the follower's open one, but not those that are pruned."""
    database, events = pipeline.database, TableStatus.read(connection, EVENTS)
    progress = read_progress(connection)
    follower = Ranges.of([progress.follower_next] if progress.follower_next else [])
    first_kept = partitions.first_whole_partition(progress.retention_floor, database.partition_ledgers)
    kept = (events.known_to_database | follower) - Ranges([(0, first_kept - 1)])
    if spans := list(kept | events.gaps):
        partitions.register(instance, names, database, spans)
    partitions.remove_pruned(instance, names, database, events.gaps | follower)


def _shown_tables(
    instance: dg.DagsterInstance, names: Names, pipeline: Pipeline, connection: Connection
) -> list[TableSpec]:
    """Returns the tables that Dagster knows, upstream first, at the versions that the database declares."""
    declared = {name: spec for name, spec in declared_with_views(connection).items() if spec.public}
    loaded = [declared.pop(spec.name) for spec in asset_tables(pipeline.catalog) if spec.name in declared]
    return loaded + [spec for name, spec in declared.items() if instance.has_asset_key(names.asset_key(name))]


@dataclass(frozen=True)
class _TableMirror:
    """One table's partitions as Dagster shows them and as the database has them, with the ways to correct Dagster."""

    instance: dg.DagsterInstance
    names: Names
    pipeline: Pipeline
    connection: Connection
    spec: TableSpec
    shown: internals.PartitionStates
    status: TableStatus
    complete: set[str]
    """The keys of the listed partitions that are complete."""
    with_gaps: set[str]
    """The keys of the listed partitions that have a gap."""
    cache: internals.PartitionStatusCache

    @classmethod
    def read(
        cls,
        instance: dg.DagsterInstance,
        names: Names,
        pipeline: Pipeline,
        connection: Connection,
        spec: TableSpec,
        cache: internals.PartitionStatusCache,
    ) -> "_TableMirror":
        # Dagster is read first. A run that ends between the two reads then counts as running, and is left alone.
        shown, listed = cache.states(names.asset_key(spec.name)), cache.listed
        status, size = TableStatus.read(connection, spec), pipeline.database.partition_ledgers
        complete = partitions.keys_within(complete_ledgers(status, read_followed_contracts(connection)), size)
        with_gaps = set(partitions.keys_of(status.gaps, size))
        return cls(
            instance, names, pipeline, connection, spec, shown, status, complete & listed, with_gaps & listed, cache
        )

    @property
    def asset(self) -> dg.AssetKey:
        return self.names.asset_key(self.spec.name)

    def clear_wrong_states(self) -> None:
        """Shows as missing each green partition that is not complete, and each red one that has no gap."""
        if wrong := (self.shown.materialized | (self.shown.failed - self.with_gaps)) - self.complete:
            self.cache.show_as_missing(self.asset, wrong)

    def report_complete_partitions(self, deadline: float) -> None:
        """Turns the complete partitions green. Many go in batches, and then only the newest gets checks."""
        keys = sorted(self.complete - self.shown.materialized - self.shown.running, reverse=True)
        singly = keys if len(keys) <= _REPORTED_ONE_BY_ONE else keys[:1]
        for key in _newest_first(singly, deadline):
            self.report_materialization(key)
        for start in range(len(singly), len(keys), _REPORTED_AT_ONCE):
            if time.monotonic() < deadline:
                self._report_batch(keys[start : start + _REPORTED_AT_ONCE])

    def _report_batch(self, keys: list[str]) -> None:
        """Reports materializations of these complete partitions in one write."""
        spans, tags = [partitions.span_of(key) for key in keys], self._version_tags(keys)
        metadata = metadata_of_complete(self.connection, self.pipeline.database, self.status, spans)
        events = [
            dg.AssetMaterialization(self.asset, partition=key, metadata=of_key, tags=tags[key])
            for key, of_key in zip(keys, metadata, strict=True)
        ]
        internals.report_materializations(self.instance, events[::-1])

    def report_filled_edges(self, notes: Mapping[str, str], deadline: float) -> None:
        """Reports the partitions that were partly filled and are now complete, unless an event already says so.

        Listing a new partition turns such a one green by its old materialization, so it would otherwise be passed over.
        The instance keeps the keys of the partly filled edges in a note.
        """
        note = _EDGES_NOTE + self.asset.to_user_string()
        noted = set(notes.get(note, "").split())
        pending = (noted & self.cache.listed) | set(self._partly_filled_edges)
        for key in _newest_first((pending & self.complete) - self.shown.running, deadline):
            holds = PartitionContents.read(self.connection, self.spec, partitions.span_of(key)).summary
            newest = self.instance.fetch_materializations(dg.AssetRecordsFilter(self.asset, asset_partitions=[key]), 1)
            said = [record.asset_event.metadata.get("holds") for record in newest.records if record.asset_event]
            if said != [dg.MetadataValue.text(holds)]:
                self.report_materialization(key)
            pending.remove(key)
        if pending != noted:
            internals.write_note(self.instance, note, " ".join(sorted(pending)))

    def report_rebuilt_partitions(self, notes: Mapping[str, str], deadline: float) -> None:
        """Reports again the partitions that were rebuilt without a run, as `dev` does, once none is stale.

        Dagster would otherwise go on showing their old row counts, and call them unsynced. Finding them means reading
        all of the asset's materializations, so the instance keeps the version for which that has been done.
        """
        note = _VERSION_NOTE + self.asset.to_user_string()
        version = "" if self.status.states.stale else self.spec.code_version
        if time.monotonic() >= deadline or notes.get(note) == version:
            return
        outdated = self._keys_of_other_versions() if version else set()
        for key in _newest_first(outdated - self.shown.running, deadline):
            self.report_materialization(key)
            outdated.remove(key)
        if not outdated:
            internals.write_note(self.instance, note, version)

    def _keys_of_other_versions(self) -> set[str]:
        """Returns the keys of the partitions with stored ledgers whose newest materialization names another version."""
        versions: dict[str | None, str] = {}
        cursor, has_more, current = None, True, self.spec.code_version
        while has_more:
            records, cursor, has_more = self.instance.fetch_materializations(self.asset, _EVENTS_PER_PAGE, cursor)
            for record in records:  # The newest come first.
                assert record.asset_materialization
                tags = record.asset_materialization.tags or {}
                versions.setdefault(record.partition_key, tags.get(_CODE_VERSION_TAG, current))
        stored = partitions.keys_of(self.status.coverage.stored_for_any, self.pipeline.database.partition_ledgers)
        return {key for key in self.cache.listed.intersection(stored) if versions.get(key, current) != current}

    def report_materialization(self, key: str) -> None:
        """Reports what a partition holds without a run, and evaluates its checks. It turns green if it is complete."""
        contents = PartitionContents.read(self.connection, self.spec, partitions.span_of(key))
        metadata = contents.metadata(self.connection, self.pipeline.database)
        event = dg.AssetMaterialization(
            self.asset, partition=key, metadata=metadata, tags=self._version_tags([key])[key]
        )
        self.instance.report_runless_asset_event(event)
        if key not in self.complete:
            self.cache.show_as_missing(self.asset, {key})
        for check in checks_of(self.spec):
            self._report_check(check, key)

    def _version_tags(self, keys: list[str]) -> dict[str, dict[str, str]]:
        """Returns, by key, the tags by which Dagster tells whether a materialization without a run is up to date."""
        by_key = {key: {_CODE_VERSION_TAG: self.spec.code_version} for key in keys}
        for upstream in map(self.names.asset_key, upstream_of(self.pipeline.catalog, self.spec)):
            for record in internals.newest_materializations(self.instance, upstream, keys):
                assert record.asset_materialization
                name, upstream_tags = upstream.to_user_string(), record.asset_materialization.tags or {}
                tags = by_key[str(record.partition_key)]
                tags[f"dagster/input_data_version/{name}"] = upstream_tags.get(_DATA_VERSION_TAG, "")
                tags[f"dagster/input_event_pointer/{name}"] = str(record.storage_id)
        for key, tags in by_key.items():
            tags[_DATA_VERSION_TAG] = hashlib.sha256(repr((key, tags)).encode()).hexdigest()
        return by_key

    def correct_checks(self, deadline: float) -> None:
        """Evaluates again each check whose latest result is no longer true, or whose run ended before giving one."""
        if time.monotonic() >= deadline:
            return
        for check in checks_of(self.spec):
            check_key = self.names.check_key(self.spec.name, check.name)
            inputs = internals.newest_check(self.instance, check_key).created_at, self.with_gaps, self.shown.running
            if _found_correct.get(check_key) == inputs:
                continue
            results = internals.check_results(self.instance, check_key)
            by_key = {key: passed for key, passed in results.items() if key and key in self.cache.listed}
            outdated = {key for key, passed in by_key.items() if passed is None}
            if check is NO_GAPS:
                outdated |= {key for key, passed in by_key.items() if passed == (key in self.with_gaps)}
            if not outdated:
                _found_correct[check_key] = inputs
            for key in _newest_first(outdated - self.shown.running, deadline):
                self._report_check(check, key)
        self._correct_newest_result()

    def _correct_newest_result(self) -> None:
        """Makes the newest `no_gaps` result fail exactly if the table has a gap. The asset graph shows only it."""
        check_key = self.names.check_key(self.spec.name, NO_GAPS.name)
        shows_gap = internals.newest_check(self.instance, check_key).passed is False
        if shows_gap != bool(self.status.gaps) and not self.shown.running:
            self._report_check(NO_GAPS, max(self.with_gaps, default=None))

    def _report_check(self, check: Check, key: str | None) -> None:
        internals.report_check(self.instance, check.evaluate(self.connection, self.names, self.spec, key), key)

    def observe_edges(self, deadline: float) -> None:
        """Says what the partly filled partitions at the ends of the stored ranges hold. The follower's is one."""
        for key in _newest_first(self._partly_filled_edges, deadline):
            self._observe(key)

    @property
    def _partly_filled_edges(self) -> list[str]:
        """The keys of the newest few incomplete partitions in which a stored range begins or ends."""
        size, stored = self.pipeline.database.partition_ledgers, self.status.coverage.stored_for_any
        edges = {partitions.key_of(ledger, size) for span in stored for ledger in span}
        return sorted((edges & self.cache.listed) - self.complete)[-_OBSERVED_PARTITIONS:]

    def _observe(self, key: str) -> None:
        """Reports an observation, unless the partition's last event is recent or still true."""
        reports = internals.newest_reports(self.instance, self.asset, key)
        if not any(report.asset_materialization for report in reports):
            # The UI shows a partition's observations only below a materialization.
            description = "Partly filled. The observations say with which ledgers."
            event = dg.AssetMaterialization(self.asset, description, partition=key, tags=self._version_tags([key])[key])
            self.instance.report_runless_asset_event(event)
            self.cache.show_as_missing(self.asset, {key})
        else:
            last, holds = reports[-1], summary_of(self.status, partitions.span_of(key))
            said = last.asset_materialization or last.asset_observation
            is_recent = any(r.asset_observation and time.time() - r.timestamp < _OBSERVE_EVERY_SECS for r in reports)
            if is_recent or (said and said.metadata.get("holds") == dg.MetadataValue.text(holds)):
                return
        contents = PartitionContents.read(self.connection, self.spec, partitions.span_of(key))
        metadata = contents.metadata(self.connection, self.pipeline.database)
        newest_ledger = max((span.last for span in contents.status.coverage.stored_for_any), default=0)
        query = "select closed_at from lumen.ledgers where sequence <= %s order by sequence desc limit 1"
        if closed_at := scalar(self.connection, query, [newest_ledger]):
            metadata["newest ledger closed at"] = dg.MetadataValue.timestamp(closed_at)
        internals.replace_observation(self.instance, dg.AssetObservation(self.asset, "Partly filled.", metadata, key))


def _newest_first(keys: Iterable[str], deadline: float) -> Iterator[str]:
    """Yields the keys from the newest partition to the oldest, until the monotonic clock reaches the deadline."""
    return takewhile(lambda _: time.monotonic() < deadline, sorted(keys, reverse=True))
