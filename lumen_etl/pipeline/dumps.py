"""Keeps a table's dump equal to an unbroken stretch of its feed."""

import hashlib
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lumen_etl.cursors import Cursor
from lumen_etl.errors import ConfigError
from lumen_etl.manifests import FORMAT, DumpedFile, Envelope, LedgerRange, Manifest, manifest_path
from lumen_etl.objects import Objects
from lumen_etl.pipeline import parquet
from lumen_etl.ranges import LAST_LEDGER, Ranges, Span
from lumen_etl.settings import Settings
from lumen_etl.signatures import is_signed_by
from lumen_etl.store import local_keys, rewinds
from lumen_etl.store.database import Connection, Database, Lock
from lumen_etl.store.frontier import Frontier
from lumen_etl.store.schema import declared_tables
from lumen_etl.store.tables import TableSpec, feed_name

_OWN_FILE = re.compile(r"\w+/[0-9]{10}-[0-9]{10}\.parquet")
_SESSION = "set jit = off; set max_parallel_workers_per_gather = 0; set work_mem = '128MB'; set statement_timeout = 0"


@dataclass(frozen=True)
class Dumped:
    ledgers: Span | None
    rows_written: int
    hole: Span | None
    """What keeps it from going further."""


def dumpable(specs: Iterable[TableSpec]) -> list[str]:
    return [spec.name for spec in specs if spec.public and not spec.latest_of]


def dump_table(database: Database, settings: Settings, table: str, through: int = LAST_LEDGER) -> Dumped:
    """Withdraws what rewinds have touched, and writes what is missing up to that ledger."""
    if not settings.dump_url:
        raise ConfigError("say where dumps go, with --out or DUMP_URL")
    with database.connect() as connection:
        if table not in (names := dumpable(declared_tables(connection).values())):
            raise ConfigError(f"there is no table of history named {table}; there are {', '.join(names) or 'none yet'}")
        connection.execute(_SESSION)
        connection.execute("select pg_advisory_lock(%s, hashtext(%s))", [Lock.DUMP.value, table])
        objects = Objects(settings.dump_url, signed=True, noun="dump folder", create=True)
        written = 0
        while True:
            dump = _Dump(connection, database, settings, objects, declared_tables(connection)[table])
            outcome = dump.extend(through)
            written += dump.rows_written
            if outcome:
                return Dumped(dump.span, written, dump.hole)


class _Dump:
    """One attempt, on one frontier."""

    def __init__(
        self, connection: Connection, database: Database, settings: Settings, objects: Objects, spec: TableSpec
    ) -> None:
        self._connection, self._database, self._objects, self._spec = connection, database, objects, spec
        self._signer = local_keys.signer(connection, settings)
        self._frontier = Frontier.read(connection, [spec])
        self._ground = self._frontier.ground(spec.name)
        self._files: list[DumpedFile] = []
        self._held, self._skipped = Ranges(), self._ground.skipped
        self._start = self._ground.start
        self._end = 0
        self.rows_written = 0
        if old := self._published():
            self._keep_what_holds(old)

    def _published(self) -> Manifest | None:
        if (content := self._objects.get(path := manifest_path(self._spec.name))) is None:
            return None
        try:
            envelope = msgspec.json.decode(content, type=Envelope)
            old = msgspec.json.decode(envelope.manifest, type=Manifest)
        except msgspec.MsgspecError as error:
            raise ConfigError(f"{path} in {self._objects.name} is not a manifest ({error}); move it away") from None
        signature, body, keys = (
            envelope.signature or "",
            bytes(envelope.manifest),
            local_keys.public_keys(self._connection),
        )
        if not any(is_signed_by(key, signature, "manifest", self._spec.name, body) for key in keys):
            raise ConfigError(
                f"{path} is another database's, or has been altered; delete it to dump anew, or choose another folder"
            )
        if old.format != FORMAT:
            raise ConfigError(f"{path} is from a newer lumen-etl; upgrade this one")
        return old

    def _keep_what_holds(self, old: Manifest) -> None:
        if not old.coverage or not old.end_cursor:
            return
        end, frontier, span = Cursor.parse(old.end_cursor), self._frontier, Span(*msgspec.structs.astuple(old.coverage))
        if end.database != frontier.database or end.generation > frontier.generation:
            raise ConfigError(f"{self._objects.name} holds another database's {old.table}; choose another folder")
        since = rewinds.between(self._connection, end.generation, frontier.generation, [old.table])
        if any(rewind.is_reset for rewind in since):
            return
        touched = Ranges((rewind.first, rewind.last) for rewind in since)
        if old.schema_version != self._spec.code_version:
            touched = Ranges([span])
        touched |= Ranges(_span(file) for file in old.files if touched & Ranges([_span(file)]))
        touched &= Ranges([span])
        if any(gone.first < frontier.retention_floor for gone in touched):
            raise ConfigError(
                f"the dump of {old.table} is out of date in ledgers that retention has dropped; choose another folder"
            )
        self._held, self._start, self._end = Ranges([span]) - touched, span.first, span.last
        self._files = [file for file in old.files if self._held.span_of(file.from_ledger)]
        self._skipped |= Ranges(msgspec.structs.astuple(one) for one in old.skipped) & self._held

    @property
    def span(self) -> Span | None:
        return self._held.span_of(self._start) if self._start else None

    @property
    def hole(self) -> Span | None:
        following = self.span.last + 1 if self.span else self._start
        return self._frontier.hole_at(self._ground, following) if following else None

    def extend(self, through: int) -> bool:
        """False if a rewind came meanwhile, so that it must start again from what it has published."""
        reach = self._start and (self._held | self._ground.passable).span_of(self._start)
        goal = Ranges([(reach.first, min(reach.last, max(through, self._end)))] if reach else [])
        self._held &= goal
        self._files = [file for file in self._files if self._held.span_of(file.from_ledger)]
        self._publish()
        kept = {file.path for file in self._files}
        for path in self._objects.list(self._spec.name):
            if path not in kept and _OWN_FILE.fullmatch(path):
                self._objects.delete(path)
        size = self._database.segment_ledgers
        for piece in (piece for span in goal - self._held for piece in span.split(size)):
            files = self._write(piece)
            if not self._frontier.still_holds(self._connection):
                return False
            self._held |= Ranges([piece])
            self._files += files
            if files:
                self._publish()
        self._publish()
        return True

    def _write(self, span: Span) -> list[DumpedFile]:
        files = []
        with tempfile.TemporaryDirectory(prefix="lumen-dump-") as folder:
            draft = Path(folder) / "draft"
            for (first, last), rows in parquet.write_files(self._connection, self._spec, span, draft):
                path = f"{self._spec.name}/{first:010d}-{last:010d}.parquet"
                with draft.open("rb") as content:
                    digest = hashlib.file_digest(content, "sha256").hexdigest()
                self._objects.put(path, draft)
                files.append(DumpedFile(path, first, last, "", "", rows, draft.stat().st_size, digest))
                self.rows_written += rows
        return files

    def _publish(self) -> None:
        span, network = self.span, self._database.network
        assert network
        start = self._frontier.issue(Cursor.before(span.first if span else 0))
        files = [
            msgspec.structs.replace(
                file,
                from_cursor=str(start.moved_to(file.from_ledger)),
                to_cursor=str(start.moved_to(file.to_ledger + 1)),
            )
            for file in sorted(self._files, key=_span)
            if span and span.first <= file.from_ledger <= span.last
        ]
        manifest = Manifest(
            format=FORMAT,
            network=network.passphrase,
            table=self._spec.name,
            schema_version=self._spec.code_version,
            columns=parquet.columns_of(self._spec),
            key=[feed_name(self._spec, name) for name in self._spec.key],
            coverage=span and LedgerRange(*span),
            skipped=[LedgerRange(*one) for one in self._skipped & Ranges([span] if span else [])],
            end_cursor=span and str(start.moved_to(span.last + 1)),
            files=files,
        )
        body = msgspec.json.encode(manifest)
        envelope = Envelope(msgspec.Raw(body), self._signer.sign("manifest", manifest.table, body))
        self._objects.put(manifest_path(manifest.table), msgspec.json.encode(envelope))


def _span(file: DumpedFile) -> Span:
    return Span(file.from_ledger, file.to_ledger)
