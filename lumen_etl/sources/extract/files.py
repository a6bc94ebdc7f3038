"""Fetches an extract's files, or some of their row groups, and checks every byte against a hash before it is used.

The manifest has the hash of each part's index, and an index has the hash of each row group and footer in its part.
"""

import hashlib
import mmap
from collections.abc import Collection
from typing import TypeVar

import msgspec
import polars as pl
import pyarrow as pa
import zstandard

from lumen_etl.chain.ranges import Ranges
from lumen_etl.errors import SourceError
from lumen_etl.formats.manifests import FORMAT, DumpedFile, ExtractManifest, Manifest, Part, PartIndex, SignedManifest
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.runtime.lazy import lazy_module
from lumen_etl.sources.extract import layout

pq = lazy_module("pyarrow.parquet")
_Manifest = TypeVar("_Manifest", Manifest, ExtractManifest)


class _Versioned(msgspec.Struct):
    format: int


class DamagedFileError(SourceError):
    """A file of an extract is missing, or is not what its manifest says."""

    def __init__(self, objects: ObjectStore, path: str, problem: str = "does not match its hash") -> None:
        super().__init__(f"the extract is damaged or has been altered: {objects.name}/{path} {problem}")


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def encode_manifest(manifest: Manifest | ExtractManifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(SignedManifest(msgspec.Raw(body), sha256=sha256(body)))


def decode_manifest(objects: ObjectStore, path: str, content: bytes | memoryview, kind: type[_Manifest]) -> _Manifest:
    """Returns the manifest in the file at `path`. Raises if it is damaged, or of a newer format."""
    try:
        envelope = msgspec.json.decode(content, type=SignedManifest)
        if envelope.signature:
            raise SourceError(f"{objects.name}/{path} belongs to a dump; give an extract a folder of its own")
        if sha256(body := bytes(envelope.manifest)) != envelope.sha256:
            raise DamagedFileError(objects, path)
        if msgspec.json.decode(body, type=_Versioned).format != FORMAT:
            raise SourceError(f"{objects.name}/{path} is from a newer lumen-etl; upgrade this one")
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise DamagedFileError(objects, path, f"is not a manifest ({error})") from None


def read_manifest(objects: ObjectStore, path: str, kind: type[_Manifest]) -> _Manifest | None:
    """Returns the manifest at `path`, or None if there is none."""
    content = objects.get(path)
    return None if content is None else decode_manifest(objects, path, content, kind)


def read_whole(objects: ObjectStore, path: str, expected_sha256: str) -> memoryview:
    if (content := objects.get(path)) is None:
        raise DamagedFileError(objects, path, "is missing")
    if sha256(content) != expected_sha256:
        raise DamagedFileError(objects, path)
    return content


def read_index(objects: ObjectStore, part: Part) -> PartIndex:
    content = read_whole(objects, path := layout.index_path(part.name), part.sha256)
    try:
        return msgspec.json.decode(zstandard.decompress(content), type=PartIndex)
    except (msgspec.MsgspecError, zstandard.ZstdError) as error:
        raise DamagedFileError(objects, path, f"is not an index ({error})") from None


def read_row_groups(objects: ObjectStore, file: DumpedFile, numbers: Collection[int]) -> pl.DataFrame:
    """Returns the rows in these row groups. Only they and the footer are fetched, and neighbours in one request."""
    if not layout.span_of(file.path):
        raise DamagedFileError(objects, file.path, "is not the name of a file of an extract")
    pieces = [file.pieces[number] for number in (*numbers, -1)]
    # The bytes that are not fetched are never touched, so they take no memory. An allocator would clear them.
    content = memoryview(mmap.mmap(-1, file.bytes))
    for request in Ranges((piece.start, piece.start + piece.length - 1) for piece in pieces):
        if (fetched := objects.get_range(file.path, request.first, request.size)) is None:
            raise DamagedFileError(objects, file.path, "is missing")
        content[request.first : request.first + len(fetched)] = fetched
    if any(sha256(content[piece.start : piece.start + piece.length]) != piece.sha256 for piece in pieces):
        raise DamagedFileError(objects, file.path)
    try:
        rows = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read_row_groups(
            sorted(numbers), use_threads=False
        )
    except (pa.ArrowException, OSError) as error:
        raise DamagedFileError(objects, file.path, f"cannot be read ({error})") from None
    return pl.DataFrame(rows)
