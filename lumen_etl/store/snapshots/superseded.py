"""Works out which of an append table's rows a snapshot supersedes, so that they stay out of the latest table.

Those are the rows up to the checkpoint, unless the ledgers are stored without a break from the row to the checkpoint.
The rule depends only on what is stored, and not on the order in which it was stored.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from psycopg import sql

from lumen_etl.chain.ranges import FIRST_LEDGER, Ranges
from lumen_etl.store.coverage.groups import groups_in
from lumen_etl.store.coverage.records import Coverage, read_coverage, read_pruned, to_multirange
from lumen_etl.store.coverage.scope import EVERY_CONTRACT
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.schema.tables import ENTRY_DETAILS, Seeding, TableSpec
from lumen_etl.store.snapshots.records import Snapshots, snapshot_for

NO_CONTRACT = ""  # The `contract_id` of WASM's rows, which are kept under every contract filter.


def ever_stored(connection: Connection, table: str) -> Coverage:
    """Returns an append table's coverage at any version, together with what retention has dropped from it."""
    return Coverage([*read_coverage(connection, table).entries, *read_pruned(connection, table).entries])


@dataclass(frozen=True)
class Superseded:
    """The ledgers whose history one latest table leaves out."""

    _by_contract: Mapping[str, Ranges]
    """The ledgers under EVERY_CONTRACT apply to each contract that is not named."""

    @classmethod
    def read(cls, connection: Connection, spec: TableSpec, snapshots: Snapshots, missing: Ranges | None = None) -> Self:
        """Compares the table's snapshots with its coverage. The `missing` ledgers count as not stored."""
        assert spec.latest_of
        if all(snapshot.seeding != Seeding.WHOLE for snapshot in snapshots.values()):
            return cls({EVERY_CONTRACT: Ranges()})
        history = ever_stored(connection, spec.latest_of)
        inputs = [ever_stored(connection, name) for name in spec.optional_details if name in ENTRY_DETAILS]
        contracts = {EVERY_CONTRACT, *snapshots, *(e.contract for part in (history, *inputs) for e in part.entries)}
        # A selector's members need no entry of their own, unless they have a snapshot by name.
        contracts.difference_update(groups_in(contracts))
        by_contract = dict.fromkeys(contracts | ({NO_CONTRACT} if spec.spans_contracts else set()), Ranges())
        for contract in by_contract:
            if (snapshot := snapshot_for(snapshots, contract)) and snapshot.seeding == Seeding.WHOLE:
                counted = _unbroken_to(snapshot.ledger, _stored_for(history, contract) - (missing or Ranges()))
                # A row may be from an optional input, and only ledgers with that input would show its next change.
                for stored in (_stored_for(coverage, contract) for coverage in inputs):
                    counted -= stored - _unbroken_to(snapshot.ledger, stored)
                by_contract[contract] = Ranges([(FIRST_LEDGER, snapshot.ledger)]) - counted
        return cls(by_contract)

    def of(self, contract: str) -> Ranges:
        return self._by_contract.get(contract, self._by_contract[EVERY_CONTRACT])

    @property
    def condition(self) -> sql.Composed:
        """An SQL condition that is true for a row in a superseded ledger of its contract."""
        general, groups = self.of(EVERY_CONTRACT), defaultdict(list)
        for contract, ledgers in self._by_contract.items():
            if ledgers != general:
                groups[tuple(ledgers)].append(contract)
        branch = sql.SQL("when contract_id = any({}::text[]) then {}::int4multirange ")
        return sql.SQL("(ledger <@ case {} when true then {}::int4multirange end)").format(
            sql.Composed([branch.format(contracts, to_multirange(*spans)) for spans, contracts in groups.items()]),
            to_multirange(*general),
        )

    def released_since(self, before: "Superseded") -> Ranges:
        """Returns the ledgers that were superseded for some contract `before`, and no longer are."""
        return Ranges.union(before.of(c) - self.of(c) for c in {*before._by_contract, *self._by_contract})


def _stored_for(coverage: Coverage, contract: str) -> Ranges:
    return coverage.stored_for_any if contract == NO_CONTRACT else coverage.stored_for(contract)


def _unbroken_to(ledger: int, ledgers: Ranges) -> Ranges:
    """Returns the unbroken run of `ledgers` that includes `ledger`, or no ledgers if there is none."""
    return Ranges([span] if (span := ledgers.span_of(ledger)) else [])
