"""Brings a table's dump up to date. A dump is a folder of Parquet files and a signed manifest that lists them.

A dump has every range of ledgers that the table holds, and keeps the ranges that retention drops later. A rewind is the
record that some ledgers' rows have changed, and the files of those ledgers are written again. Coverage is the record of
which ledgers a table holds. A frontier is the coverage and the newest rewind, as read in one snapshot.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator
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
from lumen_etl.store.coverage.rewinds import RewindTarget
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.store.coverage.status import LedgerStates
from lumen_etl.store.postgres.database import Connection, Database, Lock
from lumen_etl.store.schema.declarations import declared_tables
from lumen_etl.store.schema.tables import EVENTS, TableSpec, feed_name

_DUMP_FILE = re.compile(r"\w+/([0-9]{10})-([0-9]{10})\.parquet")
SESSION_SETTINGS = (
    "set jit = off; set max_parallel_workers_per_gather = 0; set work_mem = '128MB'; set statement_timeout = 0"
)


class OutdatedDumpError(ConfigError):
    """A dump's files are out of date, and the database does not hold what would replace them."""


@dataclasses.dataclass(frozen=True)
class Dumped:
    """The result of updating one table's dump."""

    ledgers: Ranges
    """All the ledgers that the dump now has."""
    rows_written: int
    """The number of rows that this update wrote."""
    states: LedgerStates
    """The state of each of the table's ledgers in the database."""

    def omissions(self, within: Span = ALL_LEDGERS) -> list[str]:
        """Returns a phrase for each reason why the dump lacks some ledgers, or has them only at an old version."""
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
    """Returns the names of the tables that can be dumped, which are the public append tables."""
    return [spec.name for spec in specs if spec.public and not spec.latest_of]


def dump_table(database: Database, settings: Settings, table: str, through: int = LAST_LEDGER) -> Dumped:
    """Updates the table's dump at DUMP_URL: writes missing ledgers up to `through`, and rewrites those that changed.

    Only one process updates a table's dump at a time. It starts again if rows change while it is writing them.
    """
    if not settings.dump_url:
        raise ConfigError("say where dumps go, with --out or DUMP_URL")
    with database.connect() as connection:
        if table not in (names := dumpable(declared_tables(connection).values())):
            raise ConfigError(f"there is no table of history named {table}; there are {', '.join(names) or 'none yet'}")
        connection.execute(SESSION_SETTINGS)
        connection.execute("select pg_advisory_lock(%s, hashtext(%s))", [Lock.DUMP.value, table])
        objects = ObjectStore(settings.dump_url, signed=True, noun="dump folder", create=True)
        written = 0
        while True:
            spec = declared_tables(connection)[table]
            signer = server_keys.signer(connection, settings)
            frontier, pruned = Frontier.read(connection, [spec]), read_pruned(connection, table)
            dump = _DumpUpdate(connection, database, objects, spec, signer, frontier, pruned)
            is_finished = dump.update(through)
            written += dump.rows_written
            if is_finished:
                return Dumped(dump.ledgers, written, dump.states)


class _DumpUpdate:
    """One attempt to update a dump, from one snapshot of the table's coverage."""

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
        """`pruned` is the coverage that retention has dropped from the table."""
        self._connection, self._database, self._objects, self._spec = connection, database, objects, spec
        self._signer, self._frontier, self._pruned = signer, frontier, pruned
        self._status = self._frontier.statuses[spec.name]
        self.states = self._frontier.readable([(spec.name, frozenset())]).states
        self.ledgers = Ranges()
        """The ledgers that the next manifest will list."""
        self.rows_written = 0
        self._files: list[DumpedFile] = []
        self._old_ranges: list[DumpedRange] = []
        self._old_skipped = Ranges()
        self._outdated = Ranges()
        """The ledgers of the old manifest whose files are out of date."""
        self._has_numbers = True
        """Whether the files have each amount as a number too. They all must agree, or they cannot be read as one."""
        self._is_new_chain = False
        """True if the network was reset after the old manifest was written."""
        # Where retention has dropped a contract's rows, the dump may have more than the database does now.
        lost = Ranges.union(e.ledgers - self._status.states_of(e.contract).held for e in self._pruned.entries)
        self._readable = self.states.held | self.states.skipped
        self._rewritable = self._readable - lost
        """The ledgers that can be written again without losing rows."""

    def update(self, through: int) -> bool:
        """Writes the missing and outdated ledgers, and publishes the manifest after each segment.

        Returns False if rows changed meanwhile. A new attempt must then go on from the published manifest.
        """
        if old := self._read_manifest():
            self._reuse_valid_files(old)
        goal = self._readable & (Ranges([(FIRST_LEDGER, through)]) | self._outdated)
        old_paths = {path for path in self._objects.list(self._spec.name) if _DUMP_FILE.fullmatch(path)}
        self._publish(old_paths)
        for piece in (piece for span in goal - self.ledgers for piece in span.split(self._database.segment_ledgers)):
            files = self._write_files(piece)
            if not self._frontier.still_holds(self._connection, self._spec.name, piece):
                return False
            self.ledgers |= Ranges([piece])
            self._files += files
            if files:
                self._publish(old_paths)
        self._publish(old_paths)
        return True

    def _read_manifest(self) -> Manifest | None:
        """Returns the dump's manifest, or None if it has none. Raises unless one of this database's keys signed it."""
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

    def _reuse_valid_files(self, old: Manifest) -> None:
        """Takes over the old manifest's files that are still correct, and notes which ledgers must be written again.

        Raises, before the dump is touched, if some files are out of date and the database cannot replace them.
        """
        if not old.end_cursor:
            return
        end, frontier, table = Cursor.parse(old.end_cursor), self._frontier, old.table
        if end.database != frontier.database or end.generation > frontier.generation:
            raise ConfigError(f"{self._objects.name} holds another database's {table}; choose another folder")
        targets = {RewindTarget(table), RewindTarget(EVENTS.name)}
        newer_rewinds = rewinds.between(self._connection, end.generation, frontier.generation, targets)
        if any(rewind.is_reset and rewind.target.table == EVENTS.name for rewind in newer_rewinds):
            self._is_new_chain = True
            return
        # A dump does not gain optional columns. That would rewrite every file, which retention may not allow.
        kept = [c for c in self._spec.columns if not c.is_optional or feed_name(self._spec, c.name) in old.columns]
        self._spec = dataclasses.replace(self._spec, columns=tuple(kept))
        # A new version alone changes no file, since its rebuild logs a rewind wherever rows differ.
        changed = Ranges((rewind.first, rewind.last) for rewind in newer_rewinds if rewind.target.table == table)
        if (old.columns, old.key) != (parquet.columns_of(self._spec), self._key):
            changed = Ranges([ALL_LEDGERS])
        self._files = [file for file in old.files if not changed & spans([file])]
        self._has_numbers = bool(old.extra_columns) or not self._files
        self._outdated = (changed | spans(old.files) - spans(self._files)) & old.ledgers
        if lacking := self._outdated - self._rewritable:
            can_be_indexed = not lacking - self.states.stale - self.states.filling - self.states.unrequested
            remedy = (
                "they must be indexed again first, as by `lumen-etl rebuild`"
                if can_be_indexed and not lacking & self._pruned.stored_for_any
                else "retention has dropped them; choose another folder"
            )
            raise OutdatedDumpError(
                f"the dump of {table} is out of date in ledgers {lacking}, and is left as it is: {remedy}"
            )
        self.ledgers, self._old_skipped = old.ledgers - self._outdated, spans(old.skipped)
        ever_stored = Coverage([*self._status.coverage.entries, *self._pruned.entries])
        # A manifest that 0.3.0 wrote lists no ranges, so they are worked out from the coverage.
        self._old_ranges = old.ranges or list(ranges_of(ever_stored, old.ledgers, old.schema_version))

    @property
    def _key(self) -> list[str]:
        """The table's key columns, under the names that the files give them."""
        return [feed_name(self._spec, name) for name in self._spec.key]

    def _write_files(self, span: Span) -> list[DumpedFile]:
        """Writes and uploads the span's files. Their cursors are left empty, for the manifest to fill in."""
        files = list(
            parquet.write_files(self._connection, self._objects, self._spec, span, with_numbers=self._has_numbers)
        )
        self.rows_written += sum(file.rows for file in files)
        return files

    def _publish(self, old_paths: set[str]) -> None:
        """Writes the manifest, and then deletes the old files whose ledgers it now covers with other files.

        `old_paths` has the paths of the files from before this attempt. Each path that is deleted is removed from it.
        """
        manifest = self._build_manifest()
        body = msgspec.json.encode(manifest)
        envelope = SignedManifest(msgspec.Raw(body), self._signer.sign("manifest", manifest.table, body))
        if self._is_new_chain:  # The old chain's files go first, or they would mix with the new chain's.
            for path in list(old_paths):
                self._objects.delete(path)
                old_paths.remove(path)
        self._objects.put(manifest_path(manifest.table), msgspec.json.encode(envelope))
        for path in old_paths - {file.path for file in self._files}:
            first, last = map(int, Path(path).stem.split("-"))
            if not Ranges([(first, last)]) - self.ledgers:
                self._objects.delete(path)
                old_paths.remove(path)

    def _build_manifest(self) -> Manifest:
        """Builds the manifest of the files written so far."""
        network, version = self._database.network, self._spec.code_version
        assert network
        # Archived ledgers are those that the database no longer holds in full. They keep their old description.
        archived = self.ledgers - self._rewritable if self._old_ranges else Ranges()
        archived &= spans(self._old_ranges) | self._old_skipped
        current = self.ledgers - archived
        ranges = [
            *ranges_of(self._status.coverage, current, version),
            *(
                replace(dumped, from_ledger=first, to_ledger=last)
                for dumped in self._old_ranges
                for first, last in spans([dumped]) & archived
            ),
        ]
        files = []
        for file in sorted(self._files, key=lambda file: file.from_ledger):
            start = self._cursor_at_start(self.ledgers.span_of(file.from_ledger))
            from_cursor, to_cursor = start.moved_to(file.from_ledger), start.moved_to(file.to_ledger + 1)
            files.append(replace(file, from_cursor=str(from_cursor), to_cursor=str(to_cursor)))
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
            ranges=sorted(ranges, key=lambda dumped: dumped.from_ledger),
            extra_columns=[*parquet.twin_columns(self._spec, "number").values()] if self._has_numbers else [],
        )

    def _cursor_at_start(self, span: Span | None) -> Cursor:
        """Returns the feed cursor just before an unbroken span of the dump's ledgers."""
        assert span
        return self._frontier.issue(Cursor.before(span.first))


def ranges_of(coverage: Coverage, ledgers: Ranges, version: str) -> Iterator[DumpedRange]:
    """Yields the ledgers as a manifest's ranges, split wherever the coverage has another set of contracts."""
    for span in ledgers:
        for scope in coverage.scopes(Scope(span)):
            yield DumpedRange(*scope.span, sorted(scope.contracts) or None, version)
