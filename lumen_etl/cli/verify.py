"""`verify`."""

import os
import sys

import typer

from lumen_etl.cli.session import open_indexed
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.verification import Findings, Verifier
from lumen_etl.ranges import Ranges, Span
from lumen_etl.settings import load_settings


def run_verify(span: Span, *, stored_only: bool, repair: bool) -> None:
    settings = load_settings()
    if span.first > span.last:
        raise ConfigError(f"--from {span.first} is after --to {span.last}")
    os.nice(10)  # The follower and the API come first.
    against_chain = bool(settings.lake_url or settings.rpc_url) and not stored_only
    with open_indexed(settings) as pipeline:
        verifier, damaged, unsourced = Verifier(pipeline, against_chain=against_chain), 0, Ranges()
        if not (segments := verifier.segments(span)):
            raise ConfigError("none of those ledgers is indexed; `lumen-etl status` shows which are")
        for number, segment in enumerate(segments, 1):
            if sys.stderr.isatty():
                print(f"Checking partition {number:,} of {len(segments):,}", end="\r", file=sys.stderr)
            found = verifier.check(segment)
            _print("bad", found)
            if repair and found.by_table:
                verifier.repair(found)
                _print("still bad", found := verifier.check(segment))
                if not found.by_table:
                    print(f"Repaired the partition {segment}.")
            damaged, unsourced = damaged + bool(found.by_table), unsourced | found.unsourced
    if unsourced:
        print(f"Ledgers {unsourced} were not compared with the chain: the RPC server lacks them, so give --lake.")
    if damaged:
        remedy = "Is the plugin of each such table installed?" if repair else "--repair redoes those ledgers."
        print(f"Damaged partitions: {damaged:,} of {len(segments):,}. {remedy}")
        raise typer.Exit(1)
    agreed = "their digests and the chain" if against_chain and not unsourced else "their digests"
    print(f"The rows held of ledgers {Ranges(segments)} agree with {agreed}.")


def _print(verdict: str, found: Findings) -> None:
    for table, ledgers in found.by_table:
        print(f"{table}: {verdict} in ledgers {', '.join(map(str, ledgers))}", flush=True)
