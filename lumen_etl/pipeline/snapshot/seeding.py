"""Runs the plugins on a checkpoint's entries, and returns the *seeds*: the rows that latest tables get from them.

Each entry is shown to a plugin as an update that leaves it as it is. An archived entry is shown twice, as it would be
in the ledgers: first with its last value, and then as an eviction. The archive does not tell when that happened, so the
eviction is dated at the checkpoint.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from lumen_etl.chain.ranges import FIRST_LEDGER, Span
from lumen_etl.errors import PluginError
from lumen_etl.native.jit import Buffer
from lumen_etl.pipeline.batch import Batch
from lumen_etl.pipeline.plugins.catalog import Catalog, PluginTable
from lumen_etl.pipeline.raw_inputs import RAW_INPUTS
from lumen_etl.pipeline.transform.runner import Constants, newest_rows, run_plugins
from lumen_etl.sources.archive import EntryBatch
from lumen_etl.store.postgres import wire
from lumen_etl.store.schema.tables import ACCOUNT_CHANGES, CHANGES, LIFETIME_CHANGES, TableSpec
from lumen_etl.store.snapshots.records import SeedScope

_IS_EVICTED = pl.col("change_type") == "evicted"


class Entries(NamedTuple):
    """Some entries, as the three inputs that plugins can take them by."""

    changes: pl.DataFrame
    account_changes: pl.DataFrame
    lifetime_changes: pl.DataFrame

    def as_created(self) -> "Entries":
        """Returns the changes that would have created these entries."""
        created = pl.lit("created").alias("change_type")
        accounts = self.account_changes.with_columns(previous_amount=pl.lit(None, pl.Int64))
        return Entries(self.changes.with_columns(created), accounts, self.lifetime_changes.with_columns(created))

    def as_removed(self) -> "Entries":
        """Returns the changes that would remove these entries."""
        removed = pl.lit("removed").alias("change_type")
        return Entries(
            self.changes.with_columns(removed, value=pl.lit(None, pl.Binary)),
            self.account_changes.with_columns(amount=pl.lit(None, pl.Int64)),
            self.lifetime_changes.with_columns(removed, live_until_ledger=pl.lit(None, pl.Int64)),
        )


@dataclass(frozen=True)
class Seeds:
    """One table's seeds from one batch, in COPY's binary format."""

    count: int
    rows: Buffer
    displaced: Buffer | None
    """The rows with archived entries' last values, where the row of the eviction has taken their key."""


@dataclass(frozen=True)
class SeededBatch:
    """What the plugins made of one batch. Each field is keyed by, or holds, the names of latest tables."""

    seeds: Mapping[str, Seeds]
    depend_on_creation: frozenset[str]
    """The tables whose rows would differ if the entries were new. A snapshot does not tell which are."""
    see_only_removals: frozenset[str]
    """The tables that got no rows, and would get some if the entries were removed."""


@dataclass(frozen=True)
class Seeder:
    """Makes the seeds of some latest tables. Any thread can call it."""

    catalog: Catalog
    constants: Constants
    checkpoint: int
    contracts: frozenset[str]
    """The contract filter. A batch may have other contracts' entries too, for the plugins' `seeds` functions."""
    scopes: Mapping[TableSpec, SeedScope]

    def seed(self, batch: EntryBatch) -> SeededBatch:
        """Returns the batch's seeds. Raises PluginError if a plugin fails."""
        # A function that computes a difference must not take an account for a new one.
        accounts = batch.account_changes.with_columns(previous_amount="amount")
        storage = batch.changes.filter(~_IS_EVICTED).vstack(batch.archived) if len(batch.archived) else batch.changes
        present = Entries(storage, accounts, batch.lifetime_changes.filter(~_IS_EVICTED))
        evicted_changes, evicted_lifetimes = (
            frame.filter(_IS_EVICTED).with_columns(ledger=pl.lit(self.checkpoint, frame.schema["ledger"]))
            for frame in (batch.changes, batch.lifetime_changes)
        )
        specs = list(self.scopes)
        rows, evictions = (
            self._run(specs, present),
            self._run(specs, Entries(evicted_changes, accounts[:0], evicted_lifetimes)),
        )
        seeds = {spec.name: _encode(spec, rows[spec], evictions[spec]) for spec in specs}
        unconfirmed = [spec for spec in specs if spec.name in self.catalog.unconfirmed_seeding]
        created = self._run(unconfirmed, present.as_created())
        removed = self._run([spec for spec in unconfirmed if rows[spec].is_empty()], present.as_removed())
        return SeededBatch(
            {name: each for name, each in seeds.items() if each.count},
            frozenset(spec.name for spec in created if not _agree(created[spec], rows[spec])),
            frozenset(spec.name for spec in removed if len(removed[spec])),
        )

    def _run(self, specs: list[TableSpec], entries: Entries) -> dict[TableSpec, pl.DataFrame]:
        """Returns each latest table's rows for these entries, within its scope."""
        if not specs:
            return {}
        own = self.catalog.needed_for(spec.latest_of or "" for spec in specs if spec.name in self.catalog.self_seeding)
        results = run_plugins(own, self._batch(entries, self.contracts), self.constants)
        found = {}
        for spec in specs:
            parts = [results[spec.latest_of or ""]] if spec.name in self.catalog.self_seeding else []
            if spec.seeders:
                batch = self._batch(entries, frozenset())
                parts += run_plugins([self._table_of_seeders(spec)], batch, self.constants).values()
            found[spec] = self._in_scope(spec, parts)
        return found

    def _in_scope(self, spec: TableSpec, parts: list[pl.DataFrame | PluginError]) -> pl.DataFrame:
        """Joins the results of a table's functions, less the rows that are outside its scope or have no key."""
        frames = []
        for part in parts:
            if isinstance(part, PluginError):
                raise PluginError(f"the snapshot was not loaded, because {part}")
            frames.append(part.select(column.name for column in spec.stored_columns))
        rows, scope = pl.concat(frames, how="vertical_relaxed").drop_nulls(spec.key), self.scopes[spec]
        if scope.contracts:
            return rows.filter(pl.col("contract_id").is_in(scope.contracts))
        return rows.filter(~pl.col("contract_id").is_in(scope.excluded)) if scope.excluded else rows

    def _table_of_seeders(self, spec: TableSpec) -> PluginTable:
        """Returns an append table whose rules are the latest table's `seeds` functions."""
        append = self.catalog.appends[spec.latest_of or ""]
        # A hidden table may have several rows for one entry, such as all the pools in a list.
        hidden = replace(append.spec, name=spec.name, id_column=CHANGES.id_column, public=False)
        return replace(append, spec=hidden, upstream=(), rules=self.catalog.seeders[spec.name])

    def _batch(self, entries: Entries, contracts: frozenset[str]) -> Batch:
        """Returns the entries of these contracts, or of all if there are none, as a batch without events."""
        if contracts:
            entries = Entries(*(frame.filter(pl.col("contract_id").is_in([*contracts, ""])) for frame in entries))
        events = RAW_INPUTS["events"].empty_frame.with_columns(wanted=pl.lit(True))
        details = {ACCOUNT_CHANGES.name: entries.account_changes, LIFETIME_CHANGES.name: entries.lifetime_changes}
        return Batch(Span(FIRST_LEDGER, self.checkpoint), events, entries.changes, details=details, contracts=contracts)


def _encode(spec: TableSpec, rows: pl.DataFrame, evictions: pl.DataFrame) -> Seeds:
    """Encodes a table's rows. The row of an eviction takes the place of its key's other row."""
    displaced = rows.clear()
    if len(evictions):
        evictions = newest_rows(evictions, spec.key)
        displaced = rows.join(evictions, on=spec.key, how="semi")
        rows = pl.concat([rows.join(evictions, on=spec.key, how="anti"), evictions], how="vertical_relaxed")
    encoded = wire.encode_rows(rows, spec.stored_columns)[0]
    return Seeds(len(rows), encoded, wire.encode_rows(displaced, spec.stored_columns)[0] if len(displaced) else None)


def _agree(created: pl.DataFrame, updated: pl.DataFrame) -> bool:
    """Returns whether the rows for new entries equal those for updated ones, apart from saying which they are."""
    if len(created) != len(updated):
        return False
    for one, other in zip(created.get_columns(), updated.get_columns(), strict=True):
        is_same = one.eq_missing(other)
        if one.dtype == pl.String:
            is_same |= one.eq_missing("created") & other.eq_missing("updated")
        if not is_same.all():
            return False
    return True
