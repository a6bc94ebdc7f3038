"""Implements `verify`, which checks the stored rows against their digests and the chain, and can repair them.

It works one segment (a PostgreSQL partition) at a time. Its messages call those partitions.
"""

import os
import sys

import typer

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.cli.pipelines import open_indexed
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.verify import derived_data
from lumen_etl.pipeline.verify.verifier import UNIFORM_SINCE_PROTOCOL, Findings, Verifier
from lumen_etl.store.audit import directory_audit
from lumen_etl.store.postgres.database import Connection


def run_verify(settings: Settings, span: Span, *, stored_only: bool, repair: bool) -> None:
    """Checks each segment that overlaps the span, and then the totals. Exits with 1 if any damage remains."""
    if span.first > span.last:
        raise ConfigError(f"--from {span.first} is after --to {span.last}")
    os.nice(10)  # The follower and the API get the CPU first.
    against_chain = settings.names_a_source and not stored_only
    with open_indexed(settings) as pipeline:
        if repair:
            pipeline.prepare_database()
        else:
            pipeline.connect()  # A check alone must not create or alter a table.
        verifier = Verifier(pipeline, against_chain=against_chain)
        damaged, unsourced, other_source = 0, Ranges(), Ranges()
        if not (segments := verifier.segments(span)):
            raise ConfigError("none of those ledgers is indexed; `lumen-etl status` shows which are")
        for number, segment in enumerate(segments, 1):
            if sys.stderr.isatty():
                print(f"Checking partition {number:,} of {len(segments):,}", end="\r", file=sys.stderr)
            found = verifier.check(segment)
            _print_findings("bad", found)
            if repair and found.by_table:
                verifier.repair(found)
                _print_findings("still bad", found := verifier.check(segment))
                if not found.by_table:
                    print(f"Repaired the partition {segment}.")
            elif repair:
                derived_data.renew_checksum(pipeline.connection, segment)
            damaged += bool(found.by_table)
            unsourced, other_source = unsourced | found.unsourced, other_source | found.other_source
        are_totals_bad = _verify_totals(pipeline.connection, repair=repair)
        are_totals_bad |= _verify_directory(pipeline.connection, pipeline.database.segment_ledgers, span, repair=repair)
    if unsourced:
        print(f"Ledgers {unsourced} were not compared with the chain: the sources lack them, so give --lake.")
    if other_source:
        print(
            f"This source has other events for ledgers {other_source}. That is not damage, because sources differ "
            f"before protocol {UNIFORM_SINCE_PROTOCOL}. `backfill --force` would store this source's."
        )
    if damaged:
        remedy = "Is the plugin of each such table installed?" if repair else "--repair redoes those ledgers."
        print(f"Damaged partitions: {damaged:,} of {len(segments):,}. {remedy}")
    elif are_totals_bad and not repair:
        print("The partitions are sound. --repair works the rest out again from them.")
    if damaged or are_totals_bad:
        raise typer.Exit(1)
    and_chain = " and the chain" if against_chain and not unsourced and not other_source else ""
    print(f"The rows held of ledgers {Ranges(segments)} agree with their digests{and_chain}.")


def _verify_totals(connection: Connection, *, repair: bool) -> bool:
    """Checks the totals and latest rows, repairs them if asked, and returns whether any is still wrong.

    They are computed from the segments, so this must run after the segments are repaired.
    """
    for name, where in (bad := derived_data.check_totals(connection)).items():
        print(f"{name}: bad {where}")
    if repair and bad:
        derived_data.restore_totals(connection)
        for name, where in (bad := derived_data.check_totals(connection)).items():
            print(f"{name}: still bad {where}")
        if not bad:
            print("Repaired the totals and latest rows.")
    return bool(bad)


def _verify_directory(connection: Connection, segment_ledgers: int, span: Span, *, repair: bool) -> bool:
    """Checks the directory of the locators, repairs it if asked, and returns whether it is still wrong."""
    for lookup, group in (bad := directory_audit.damaged_groups(connection, segment_ledgers, span)):
        print(f"directory of {lookup}: bad in ledgers {group}")
        if repair:
            directory_audit.unlist(connection, lookup, group)
    if repair and bad:
        print("Repaired the directory.")
    return bool(bad) and not repair


def _print_findings(verdict: str, found: Findings) -> None:
    for table, ledgers in found.by_table:
        print(f"{table}: {verdict} in ledgers {', '.join(map(str, ledgers))}", flush=True)
