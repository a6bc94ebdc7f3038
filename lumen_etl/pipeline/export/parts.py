"""Writes one part of an extract: a Parquet file for each raw input of some consecutive ledgers, and their index."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import polars as pl
import zstandard

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.formats.manifests import FORMAT, DumpedRange, LedgerRange, Manifest, Part, PartIndex
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.export import parquet
from lumen_etl.pipeline.export.row_groups import Arranger
from lumen_etl.plugin.values import key
from lumen_etl.runtime.concurrency import CORES, ordered_map
from lumen_etl.sources.base import DecodedLedgers
from lumen_etl.sources.extract import files, layout
from lumen_etl.sources.extract.layout import CHANGES, EVENTS, TOUCHED, TRANSACTIONS, WASM
from lumen_etl.xdr.details.frames import touch_frame
from lumen_etl.xdr.scan import ScannedLedger

# A dictionary pays only for columns with few values. zstd does better alone on hashes and XDR.
_DICTIONARY_COLUMNS = [
    *("ledger", "ledger_closed_at", "contract_id", "event_type", "event_name", "change_type", "durability", "asset"),
    *("result_code", "memo_type", "operation_types", "venue", "sell_token", "buy_token", "function"),
    *("holder", "source_account", "fee_account", f"{TOUCHED}.list.element"),
]


def decode(ledgers: Sequence[ScannedLedger]) -> DecodedLedgers:
    """Returns ledgers that were scanned without a filter as the rows of each of an extract's tables."""
    batch = Batch.of(ledgers)
    frames = {EVENTS: batch.events, CHANGES: batch.changes, **batch.details}
    touches = touch_frame(batch.headers, [ledger.details for ledger in ledgers if ledger.details])
    touched = touches.group_by("ledger", "position").agg(
        pl.col("contract_id").unique(maintain_order=True).alias(TOUCHED)
    )
    frames[TRANSACTIONS] = (
        frames[TRANSACTIONS]
        .join(touched, on=["ledger", "position"], how="left", maintain_order="left")
        .with_columns(
            pl.col(TOUCHED).fill_null([]),
            pl.when(pl.col("fee_account") != pl.col("source_account")).then("fee_account"),
        )
    )
    modules = [(ledger.header.sequence, files.sha256(code), code) for ledger in ledgers for code in ledger.wasms]
    frames[WASM] = pl.DataFrame(modules, layout.SCHEMAS[WASM], orient="row")
    typed = {table: frames[table][list(schema)].cast(pl.Schema(schema)) for table, schema in layout.SCHEMAS.items()}
    return DecodedLedgers(batch.headers, typed, ())


def write_part(
    objects: ObjectStore, network: Network, source: str, batches: Sequence[DecodedLedgers], *, is_merged: bool = False
) -> Part:
    """Stores the files of consecutive batches from `decode`, and returns the part for the manifest to name."""
    first, last = batches[0].headers[0], batches[-1].headers[-1]
    span = Span(first.sequence, last.sequence)
    frames = {table: pl.concat(batch.frames[table] for batch in batches) for table in layout.SCHEMAS}
    name, arranger = layout.new_name(span, is_merged=is_merged), Arranger(frames)

    def write_table(table: str) -> tuple[Manifest, dict[str, list[int]]]:
        arranged = arranger.arrange(table)
        rows = parquet.to_arrow(arranged.rows)
        file = parquet.write_file(
            objects,
            layout.file_path(table, name),
            span,
            (rows[start:end] for start, end in pairwise([*arranged.starts, len(rows)])),
            in_pieces=True,
            compression_level=3,
            use_dictionary=_DICTIONARY_COLUMNS,
            write_statistics=["ledger"],
            store_schema=False,
        )
        columns = {column.name: column.kind.value for column in layout.COLUMNS[table]}
        description = FORMAT, network.passphrase, table, "1", columns, list[str]()
        manifest = Manifest(*description, LedgerRange(*span), [], None, [file], [DumpedRange(*span, None, "1")])
        return manifest, arranged.by_contract

    written = dict(zip(frames, ordered_map(write_table, frames, threads=CORES, ahead=len(frames)), strict=True))
    index = PartIndex(
        {table: manifest for table, (manifest, _) in written.items()},
        {table: row_groups for table, (_, row_groups) in written.items()},
        _contracts_with_new_code(frames[EVENTS], frames[CHANGES]),
    )
    content = zstandard.compress(msgspec.json.encode(index))
    objects.put(layout.index_path(name), content)
    assert first.previous_hash
    assert last.hash
    return Part(name, *span, first.previous_hash.hex(), last.hash.hex(), source, files.sha256(content))


def _contracts_with_new_code(events: pl.DataFrame, changes: pl.DataFrame) -> list[str]:
    """Returns the contracts that these rows show to be deployed or upgraded."""
    deployed = changes.filter(change_type="created").filter(key().is_instance_key())["contract_id"]
    upgraded = events["contract_id"].filter(
        (events["event_type"] == "system") & (events["event_name"] == "executable_update")
    )
    return sorted({*deployed, *upgraded})
