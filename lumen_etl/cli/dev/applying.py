"""Applies one snapshot of the plugins, in a process of its own: tries it, switches to it, and rebuilds the tables.

The process is forked from one that has imported this module, so it starts in milliseconds. Whatever a plugin does to
it, `dev` goes on, and a newer save simply kills it. A snapshot is a copy of the plugins' editable files.
"""

import gc
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from io import TextIOWrapper
from multiprocessing.connection import Connection as Pipe
from typing import cast

import psycopg

import lumen_etl.xdr.navigate
import lumen_etl.xdr.render  # noqa: F401  # Plugins would import these two on first use, which is after the fork.
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.dev.messages import NOT_LOADED, Accepted, Attempt, Finished, Rejected, Served
from lumen_etl.cli.dev.trial import Trial, is_draft, recent_ledgers, removed_extensions, syntax_errors
from lumen_etl.cli.dev.watchdog import start_watchdog
from lumen_etl.cli.supervisor import log
from lumen_etl.errors import LumenError, PluginError
from lumen_etl.pipeline.ingest import Pipeline
from lumen_etl.pipeline.plan import Job, plan
from lumen_etl.pipeline.plugins.discovery import describe_error
from lumen_etl.pipeline.plugins.installation import Installation, load_installation
from lumen_etl.pipeline.plugins.snapshots import activate
from lumen_etl.pipeline.report import Report
from lumen_etl.runtime.startup import tune_process
from lumen_etl.sources.choice import Sources
from lumen_etl.store.coverage.records import ALL_LEDGERS
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.postgres.database import Lock
from lumen_etl.store.postgres.table_locks import TableBusyError
from lumen_etl.store.schema.declarations import declare_tables, declared_tables, forget_extensions
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.view_declarations import declare_views

_LOG_EVERY_SECS = 10


def apply_snapshot(attempt: Attempt, environment: Mapping[str, str], pipe: Pipe) -> None:
    """Runs the attempt, and reports its steps on the pipe. This is the process's main function."""
    os.setsid()  # Ctrl-C then reaches only the supervisor.
    os.environ.clear()
    os.environ.update(environment)
    gc.freeze()
    tune_process()
    for source in (load_installation, declare_tables):  # Their notices would advise what `dev` is doing already.
        logging.getLogger(source.__module__).disabled = True
    cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)  # A plugin's prints must survive a kill.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    activate(attempt.snapshot)
    start_watchdog(attempt.handover, "apply")
    try:
        pipe.send(_apply(attempt, pipe))
    except (LumenError, psycopg.Error) as error:
        log("dev", f"error: {' '.join(str(error).split())}. Save again to retry.")
        pipe.send(Finished())
    except BaseException as error:  # A plugin can raise anything, even KeyboardInterrupt.
        pipe.send(Rejected([describe_error(error)]))
    os._exit(0)  # A thread that a plugin has started must not keep the process alive.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _apply(attempt: Attempt, pipe: Pipe) -> Rejected | Finished:
    settings, database, files = attempt.settings, attempt.database, attempt.snapshot.files
    if errors := list(syntax_errors({path: files[path] for path in sorted(attempt.changed & files.keys())})):
        return Rejected(errors)
    installation = load_installation(settings.plugins_dir)
    sources = Sources(settings, database.network)
    with (
        closing(Pipeline(settings, database, installation.catalog, sources)) as pipeline,
        database.connect() as lock_connection,
    ):
        # This lock tells Dagster's sensor to leave the stale ledgers to this process.
        lock_connection.execute("select pg_advisory_lock_shared(%s, 0)", [Lock.BACKFILL.value])
        recent = recent_ledgers(pipeline.connect())
        if attempt.is_new:
            trial = Trial(pipeline, installation, attempt.running.specs if attempt.running else {})
            load_errors = [trial.with_place(problem) for problem in _new_problems(attempt, installation)]
            if errors := load_errors or trial.api_errors() or trial.table_errors(recent) or trial.view_errors(recent):
                return Rejected(errors)
        specs = {spec.name: spec for spec in pipeline.catalog.specs}
        pipe.send(Accepted(specs, frozenset(map(str, installation.problems))))
        pipe.recv()  # The supervisor answers when it has told the follower to stop.
        tables = frozenset(pipeline.catalog.appends) - _switch(attempt, pipeline)
        if recent:
            tables = _rebuild(pipeline, tables, recent)
        pipe.send(Served())
        os.nice(10)  # The follower and the API get the CPU first.
        _rebuild_history(pipeline, tables)
    return Finished()


def _new_problems(attempt: Attempt, installation: Installation) -> list[str]:
    """Returns the load errors that this snapshot is to blame for, and shows the others if `dev` is only starting."""
    problems = [str(problem) for problem in installation.problems if NOT_LOADED not in str(problem)]
    if attempt.running:
        return [problem for problem in problems if problem not in attempt.running.problems]
    if editable := [problem for problem in problems if any(path in problem for path in attempt.changed)]:
        return editable
    for problem in problems:
        log("dev", f"error: {problem}")
    return []


def _switch(attempt: Attempt, pipeline: Pipeline) -> set[str]:
    """Alters the tables and publishes the snapshot, between two API requests. Returns the tables that were refused."""
    connection, specs, handover = pipeline.connection, pipeline.catalog.specs, attempt.handover
    running: Mapping[str, TableSpec] = attempt.running.specs if attempt.running else {}
    declared = declared_tables(connection)
    pairs = [(spec, declared[spec.name]) for spec in specs if spec.name in declared]
    drafts = {spec.name for spec, stored in pairs if is_draft(spec, stored)}
    forget_extensions(connection, [spec.name for spec, stored in pairs if removed_extensions(spec, stored, running)])
    while True:
        with handover.pausing_requests():
            refused = declare_tables(connection, specs, pipeline.catalog.everything, drafts)
            refused |= declare_views(connection, pipeline.catalog.views.values())
            if not (busy := [error for error in refused.values() if isinstance(error, TableBusyError)]):
                if attempt.is_new:
                    handover.publish(attempt.snapshot)
                break
        log("dev", f"{busy[0]}; waiting")
        busy[0].wait(connection)
    for error in refused.values():
        log("dev", f"error: {error}")
    for name in sorted(running.keys() & declared.keys() - {spec.name for spec in specs}):
        if running[name].public:
            log("dev", f"No plugin declares {name} now. Its rows stay until `lumen-etl plugins drop {name}`.")
    return set(refused)


def _rebuild(pipeline: Pipeline, tables: frozenset[str], span: Span) -> frozenset[str]:
    """Builds what the tables lack of the span. Shows any errors, and returns the tables that had none."""
    report = pipeline.run(Job(Scope(span), tables))
    failures: dict[str, PluginError] = {name: table.error for name, table in report.tables.items() if table.error}
    for error in failures.values():
        log("dev", f"error: {error}")
    return tables - failures.keys()


def _rebuild_history(pipeline: Pipeline, tables: frozenset[str]) -> None:
    """Builds all that the tables still lack, one segment at a time and newest first."""
    steps = plan(pipeline.prepare_database(), pipeline.catalog, Job(Scope(ALL_LEDGERS), tables))
    ledgers, names = Ranges(step.scope.span for step in steps), {name for step in steps for name in step.plugins}
    started = logged_at = time.monotonic()
    left = ledgers.size
    for span in reversed([part for whole in ledgers for part in whole.split(pipeline.database.segment_ledgers)]):
        if not names & (tables := _rebuild(pipeline, tables, span)):
            break
        left -= span.size
        if left and time.monotonic() - logged_at > _LOG_EVERY_SECS:
            log("dev", f"Rebuilt back to ledger {span.first}; {left:,} ledgers to go")
            logged_at = time.monotonic()
    report = Report()
    pipeline.finish_latest_tables(tables, report)
    for problem in report.problems:
        log("dev", f"error: {problem}")
    if rebuilt := sorted(names & tables):
        log("dev", f"Rebuilt the history of {', '.join(rebuilt)} in {time.monotonic() - started:.1f} s")
