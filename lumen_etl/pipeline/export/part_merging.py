"""Merges an extract's short parts, so that updating it every few ledgers does not leave ever more files.

A *part* is the files of some consecutive ledgers. A *block* is the ledgers that one part can span at most. Merging
writes a new part, which then takes the short ones' place in the manifest in one step.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import polars as pl

from lumen_etl.chain.headers import Header
from lumen_etl.formats.manifests import Part
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.extract import files, layout

MAX_SHORT_PARTS = 8
"""A block that is not complete yet is merged once it has more consecutive parts than this."""


def mergeable_runs(parts: Sequence[Part], block_ledgers: int) -> Iterator[list[Part]]:
    """Yields each run of consecutive parts that is due to be merged: it reaches its block's end, or it is long."""
    for block, of_block in groupby(parts, lambda part: part.from_ledger // block_ledgers):
        runs: list[list[Part]] = []
        for part in (part for part in of_block if not part.is_full):
            if runs and (runs[-1][-1].to_ledger + 1, runs[-1][-1].source) == (part.from_ledger, part.source):
                runs[-1].append(part)
            else:
                runs.append([part])
        for run in runs:
            reaches_end = run[-1].to_ledger + 1 == (block + 1) * block_ledgers
            if len(run) > (1 if reaches_end else MAX_SHORT_PARTS):
                yield run


def read_part(objects: ObjectStore, part: Part) -> DecodedLedgers:
    """Returns a part's rows in chain order, as `parts.write_part` takes them. Only its two ends have a header."""
    index, frames = files.read_index(objects, part), {}
    for table, schema in layout.SCHEMAS.items():
        (file,) = index.tables[table].files
        rows = (
            files.read_row_groups(objects, file, range(len(file.pieces) - 1))
            if file.rows
            else pl.DataFrame(schema=schema)
        )
        frames[table] = rows.sort([name for name in ("ledger", "position") if name in schema], maintain_order=True)
    first = Header(part.from_ledger, previous_hash=bytes.fromhex(part.previous_hash))
    return DecodedLedgers([first, Header(part.to_ledger, hash=bytes.fromhex(part.hash))], frames, ())
