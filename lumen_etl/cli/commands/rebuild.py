"""Implements `rebuild`, which redoes plugins' tables and rollups from the stored rows.

A latest table keeps the newest row for each key of an append table.
"""

import signal

from lumen_etl.chain.ranges import Ranges
from lumen_etl.chain.selectors import option_for
from lumen_etl.cli.execution import execute_steps
from lumen_etl.cli.pipelines import open_indexed
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.orchestration.assets import IngestConfig
from lumen_etl.orchestration.runs import backfilling
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, WriteStep, plan
from lumen_etl.store.coverage.records import ALL_LEDGERS, read_pruned, split_into_scopes
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import TableStatus
from lumen_etl.store.publishing import publishing
from lumen_etl.store.rollups import queue as rollup_queue
from lumen_etl.store.rollups import recounting
from lumen_etl.store.schema.declarations import forget_extensions
from lumen_etl.store.schema.tables import EVENTS


def run_rebuild(settings: Settings, table: str | None, *, force: bool) -> None:
    """Rebuilds a table and those built from it, or with None every plugin table. `force` also redoes current rows."""
    with open_indexed(settings) as pipeline:
        catalog = pipeline.catalog
        rollups = frozenset(name for name in catalog.rollups if table in (None, name))
        chosen = catalog.select({table} - rollups) if table else frozenset(catalog.appends)
        if EVENTS.name in chosen:
            raise ConfigError("events come from the chain; redo them with `lumen-etl backfill --force`")
        job = Job(Scope(ALL_LEDGERS), catalog.dependants(chosen), force=force)
        if force and table:
            with pipeline.database.connect() as connection:
                forget_extensions(connection, job.tables)
        pipeline.record_table_versions(job.tables | rollups, insist=True)
        pipeline.wait_for_readers(job.tables | rollups)
        if force:
            with publishing(pipeline.connection):
                for name in rollups:
                    rollup_queue.enqueue_history(pipeline.connection, catalog.rollups[name].spec)
        is_recounting = recounting.has_work(pipeline.connection, [catalog.rollups[name] for name in rollups])
        no_steps = "The rollups are up to date now." if is_recounting else "Nothing is stale or missing."
        with backfilling(pipeline.database) as lock_connection:
            steps, config = (
                plan(pipeline.connection, catalog, job),
                IngestConfig(contract_ids=[], tables=[], force=force),
            )
            _require_source(settings, steps)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            execute_steps(pipeline, lock_connection, job, steps, config, no_steps)
        _report_what_needs_a_source(pipeline, {name for step in steps for name in step.plugins})


def _require_source(settings: Settings, steps: list[WriteStep]) -> None:
    """Raises if a rebuild must read ledgers again, and no source was named. It never reads a public one unasked."""
    if not settings.names_a_source and (to_read := [step for step in steps if step.from_source]):
        names = ", ".join(sorted({name for step in to_read for name in step.plugins}))
        raise ConfigError(
            f"--table stored ledgers {Ranges(step.scope.span for step in to_read)} of {names} without their inputs; "
            "give --extract, --lake or --rpc to read those again"
        )


def _report_what_needs_a_source(pipeline: Pipeline, rebuilt: set[str]) -> None:
    """Prints the backfills that would finish what a rebuild of the `rebuilt` tables could not.

    A rebuild reads only stored events. So it cannot build ledgers that are missing, or redo a latest table's rows
    from ledgers that retention has dropped.
    """
    connection = pipeline.connection
    if (events := TableStatus.read(connection, EVENTS)).gaps:
        scope = min(split_into_scopes(events.gaps_by_contract), key=lambda scope: scope.span)
        options = "".join(f" {option_for(name)}" for name in sorted(scope.wanted_keys)) if scope.contracts else ""
        backfill = f"lumen-etl backfill --from {scope.span.first} --to {scope.span.last}{options}"
        print(f"Ledgers {events.gaps} are not stored. Start with `{backfill}`.")
    for spec in (spec for spec in pipeline.catalog.latests.values() if spec.latest_of in rebuilt):
        assert spec.latest_of
        dropped = (
            read_pruned(connection, spec.latest_of).stored_for_any - TableStatus.read(connection, spec).states.held
        )
        for first, last in dropped.hull:
            print(
                f"{spec.name} keeps its earlier rows from ledgers {dropped}, which retention has dropped. "
                f"To redo them too, run `lumen-etl backfill --from {first} --to {last}`."
            )
