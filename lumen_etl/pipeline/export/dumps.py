"""Keeps a table's dump equal to every range that the table holds, or held before retention dropped it."""

import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.formats.cursors import Cursor
from lumen_etl.formats.manifests import (
    FORMAT,
    DumpedFile,
    DumpedRange,
    LedgerRange,
    Manifest,
    SignedManifest,
    manifest_path,
    spans,
)
from lumen_etl.formats.signatures import Signer, is_signed_by
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.pipeline.export import parquet
from lumen_etl.store.access import server_keys
from lumen_etl.store.coverage import rewinds
from lumen_etl.store.coverage.frontier import Frontier
from lumen_etl.store.coverage.records import ALL_LEDGERS, Coverage, read_pruned
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import LedgerStates
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, TableSpec, feed_name

_OWN_FILE = re.compile(r"\w+/([0-9]{10})-([0-9]{10})\.parquet")
_SESSION = "set jit = off; set max_parallel_workers_per_gather = 0; set work_mem = '128MB'; set statement_timeout = 0"


class OutdatedDumpError(ConfigError):
    """A dump's files are out of date, and the database does not hold what would replace them."""


@dataclass(frozen=True)
class Dumped:
    ledgers: Ranges
    rows_written: int
    states: LedgerStates
    """Of the table's ledgers in the database."""

    def omissions(self, within: Span = ALL_LEDGERS) -> list[str]:
        """What the dump lacks, or has only at an old version, and why."""
        bounds, inside = Ranges([within]), self.ledgers.hull
        reasons = {
            "are stale until `lumen-etl rebuild`": self.states.stale,
            "are not yet indexed in full": self.states.filling,
            "were skipped": self.states.skipped,
            "are not asked for": (self.states.unrequested & inside) - self.ledgers,
            "were dropped by retention before they were dumped": (self.states.pruned & inside) - self.ledgers,
        }
        return [f"ledgers {ledgers & bounds} {reason}" for reason, ledgers in reasons.items() if ledgers & bounds]


def dumpable(specs: Iterable[TableSpec]) -> list[str]:
    return [spec.name for spec in specs if spec.public and not spec.latest_of]


def dump_table(database: Database, settings: Settings, table: str, through: int = LAST_LEDGER) -> Dumped:
    """Rewrites what rewinds have touched, and writes what is missing up to that ledger."""
    if not settings.dump_url:
        raise ConfigError("say where dumps go, with --out or DUMP_URL")
    with database.connect() as connection:
        if table not in (names := dumpable(declared_tables(connection).values())):
            raise ConfigError(f"there is no table of history named {table}; there are {', '.join(names) or 'none yet'}")
        connection.execute(_SESSION)
        connection.execute("select pg_advisory_lock(%s, hashtext(%s))", [Lock.DUMP.value, table])
        objects = ObjectStore(settings.dump_url, signed=True, noun="dump folder", create=True)
        written = 0
        while True:
            spec = declared_tables(connection)[table]
            signer = server_keys.signer(connection, settings)
            frontier, pruned = Frontier.read(connection, [spec]), read_pruned(connection, table)
            dump = _Dump(connection, database, objects, spec, signer, frontier, pruned)
            is_finished = dump.update(through)
            written += dump.rows_written
            if is_finished:
                return Dumped(dump.ledgers, written, dump.states)


class _Dump:
    """One attempt, on one frontier."""

    def __init__(
        self,
        connection: Connection,
        database: Database,
        objects: ObjectStore,
        spec: TableSpec,
        signer: Signer,
        frontier: Frontier,
        pruned: Coverage,
    ) -> None:
        self._connection, self._database, self._objects, self._spec = connection, database, objects, spec
        self._signer, self._frontier, self._pruned = signer, frontier, pruned
        self._standing = self._frontier.standings[spec.name]
        self.states = self._frontier.readable([(spec.name, frozenset())]).states
        self.ledgers = Ranges()
        """Those that the manifest vouches for."""
        self.rows_written = 0
        self._files: list[DumpedFile] = []
        self._old_ranges: list[DumpedRange] = []
        self._old_skipped = Ranges()
        self._withdrawn = Ranges()
        self._is_new_chain = False
        # Where retention has dropped a contract's rows, the dump may have more than the database does now.
        lost = Ranges.union(e.ledgers - self._standing.states_of(e.contract).held for e in self._pruned.entries)
        self._readable = self.states.held | self.states.skipped
        self._rewritable = self._readable - lost

    def update(self, through: int) -> bool:
        """False if rows changed meanwhile, so that it must start again from what it has published."""
        if old := self._published():
            self._keep_what_holds(old)
        goal = self._readable & (Ranges([(FIRST_LEDGER, through)]) | self._withdrawn)
        on_disk = {path for path in self._objects.list(self._spec.name) if _OWN_FILE.fullmatch(path)}
        self._publish(on_disk)
        for piece in (piece for span in goal - self.ledgers for piece in span.split(self._database.segment_ledgers)):
            files = self._write(piece)
            if not self._frontier.still_holds(self._connection, self._spec.name, piece):
                return False
            self.ledgers |= Ranges([piece])
            self._files += files
            if files:
                self._publish(on_disk)
        self._publish(on_disk)
        return True

    def _published(self) -> Manifest | None:
        if (content := self._objects.get(path := manifest_path(self._spec.name))) is None:
            return None
        try:
            envelope = msgspec.json.decode(content, type=SignedManifest)
            old = msgspec.json.decode(envelope.manifest, type=Manifest)
        except msgspec.MsgspecError as error:
            raise ConfigError(f"{path} in {self._objects.name} is not a manifest ({error}); move it away") from None
        signature, body = envelope.signature or "", bytes(envelope.manifest)
        keys = server_keys.public_keys(self._connection)
        if not any(is_signed_by(key, signature, "manifest", self._spec.name, body) for key in keys):
            raise ConfigError(
                f"{path} is another database's, or has been altered; delete it to dump anew, or choose another folder"
            )
        if old.format != FORMAT:
            raise ConfigError(f"{path} is from a newer lumen-etl; upgrade this one")
        return old

    def _keep_what_holds(self, old: Manifest) -> None:
        """Raises, and so leaves the dump as it is, if files are out of date and cannot be replaced."""
        if not old.end_cursor:
            return
        end, frontier, table = Cursor.parse(old.end_cursor), self._frontier, old.table
        if end.database != frontier.database or end.generation > frontier.generation:
            raise ConfigError(f"{self._objects.name} holds another database's {table}; choose another folder")
        since = rewinds.between(self._connection, end.generation, frontier.generation, {table, EVENTS.name})
        if any(rewind.is_reset and rewind.table == EVENTS.name for rewind in since):
            self._is_new_chain = True
            return
        # A new version alone changes no file, since its rebuild logs a rewind wherever rows differ.
        changed = Ranges((rewind.first, rewind.last) for rewind in since if rewind.table == table)
        if (old.columns, old.key) != (parquet.columns_of(self._spec), self._key):
            changed = Ranges([ALL_LEDGERS])
        self._files = [file for file in old.files if not changed & spans([file])]
        self._withdrawn = (changed | spans(old.files) - spans(self._files)) & old.ledgers
        if lacking := self._withdrawn - self._rewritable:
            is_coming = not lacking - self.states.stale - self.states.filling - self.states.unrequested
            remedy = (
                "they must be indexed again first, as by `lumen-etl rebuild`"
                if is_coming and not lacking & self._pruned.held_for_any
                else "retention has dropped them; choose another folder"
            )
            raise OutdatedDumpError(
                f"the dump of {table} is out of date in ledgers {lacking}, and is left as it is: {remedy}"
            )
        self.ledgers, self._old_skipped = old.ledgers - self._withdrawn, spans(old.skipped)
        ever_held = Coverage([*self._standing.coverage.entries, *self._pruned.entries])
        self._old_ranges = old.ranges or list(_ranges_of(ever_held, old.ledgers, old.schema_version))

    @property
    def _key(self) -> list[str]:
        return [feed_name(self._spec, name) for name in self._spec.key]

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

    def _publish(self, on_disk: set[str]) -> None:
        """Writes the manifest, and only then deletes the files whose ledgers it has from others."""
        manifest = self._manifest()
        body = msgspec.json.encode(manifest)
        envelope = SignedManifest(msgspec.Raw(body), self._signer.sign("manifest", manifest.table, body))
        for path in list(on_disk) if self._is_new_chain else ():  # Left over, they would mix with the new chain's.
            self._objects.delete(path)
            on_disk.remove(path)
        self._objects.put(manifest_path(manifest.table), msgspec.json.encode(envelope))
        for path in on_disk - {file.path for file in self._files}:
            first, last = map(int, Path(path).stem.split("-"))
            if not Ranges([(first, last)]) - self.ledgers:
                self._objects.delete(path)
                on_disk.remove(path)

    def _manifest(self) -> Manifest:
        network, version = self._database.network, self._spec.code_version
        assert network
        archived = self.ledgers - self._rewritable if self._old_ranges else Ranges()
        archived &= spans(self._old_ranges) | self._old_skipped
        current = self.ledgers - archived
        ranges = [
            *_ranges_of(self._standing.coverage, current, version),
            *(
                replace(own, from_ledger=first, to_ledger=last)
                for own in self._old_ranges
                for first, last in spans([own]) & archived
            ),
        ]
        files = []
        for file in sorted(self._files, key=lambda file: file.from_ledger):
            start = self._cursor_at_start(self.ledgers.span_of(file.from_ledger))
            cursors = (str(start.moved_to(ledger)) for ledger in (file.from_ledger, file.to_ledger + 1))
            files.append(replace(file, **dict(zip(("from_cursor", "to_cursor"), cursors, strict=True))))
        first = next(iter(self.ledgers), None)
        return Manifest(
            format=FORMAT,
            network=network.passphrase,
            table=self._spec.name,
            schema_version=version,
            columns=parquet.columns_of(self._spec),
            key=self._key,
            coverage=first and LedgerRange(*first),
            skipped=[LedgerRange(*span) for span in self.states.skipped & current | self._old_skipped & archived],
            end_cursor=first and str(self._cursor_at_start(first).moved_to(first.last + 1)),
            files=files,
            ranges=sorted(ranges, key=lambda own: own.from_ledger),
        )

    def _cursor_at_start(self, stretch: Span | None) -> Cursor:
        assert stretch
        return self._frontier.issue(Cursor.before(stretch.first))


def _ranges_of(coverage: Coverage, ledgers: Ranges, version: str) -> Iterator[DumpedRange]:
    for span in ledgers:
        for scope in coverage.scopes(Scope(span)):
            yield DumpedRange(*scope.span, sorted(scope.contracts) or None, version)
