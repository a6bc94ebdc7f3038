"""Defines how a plugin's handlers read the database. The API implements these protocols.

An *append table* has a row for each event or storage change. A *latest table* has the newest row of an append table for
each key. *Coverage* is the record of which ledgers a table holds.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from lumen_etl.chain.ranges import Ranges
from lumen_etl.plugin.api.listings import ListCoverage, Listing, Row
from lumen_etl.plugin.api.parameters import AsOfPaging, Paging
from lumen_etl.store.schema.contract_totals import ContractTotal
from lumen_etl.store.schema.rollup_specs import Period


class Party(NamedTuple):
    """Selects the rows in which any one of the columns holds the address."""

    columns: Sequence[str]
    address: str


class FetchedInstance(Protocol):
    """A contract's instance entry that was fetched over RPC. Its last change may be in no indexed ledger."""

    @property
    def modified_ledger(self) -> int:
        """The ledger of the entry's last change."""

    @property
    def read_ledger(self) -> int:
        """The chain's newest ledger when the entry was fetched."""

    @property
    def read_at(self) -> datetime: ...

    @property
    def plugin_rows(self) -> Mapping[str, Sequence[Row]]:
        """The rows that each table's function made of the entry, by the table's name."""


@dataclass(frozen=True)
class KeyRules:
    """Says how to follow one key of a latest table through the rows of its append table."""

    identity: Sequence[str]
    """The columns that, with the contract, find the key's rows. The append table should have an index on them."""
    constant: Sequence[str] = ()
    """Columns besides the table's key that are the same in all of a key's rows. Filters on them narrow a search."""
    deleted_when: Sequence[Mapping[str, str]] = ()
    """A row deletes its key if it has all the values of any one of these mappings."""

    def is_deletion(self, row: Row) -> bool:
        return any(all(row.get(name) == text for name, text in pattern.items()) for pattern in self.deleted_when)


class History(Protocol):
    """Reads the values that a latest table's keys had at any ledger, and claims only what coverage proves."""

    def newest(self, contract: str, **equal: str) -> list[Row]:
        """Returns the newest row of up to ten keys whose columns have these values, newest first.

        Instances that were fetched over RPC are left out.
        """

    def versions(self, newest: Row, limit: int, ledger: int | None) -> list[Row]:
        """Returns a key's row at the end of each ledger that changed it, newest first, from `ledger` back.

        `newest` is the key's row in the latest table, which retention keeps after it has dropped the history.
        """

    def valid_at(self, contract: str, seen_at: int | None, ledger: int | None, what: str) -> int:
        """Returns the ledger at which a value is known to hold: `ledger`, or the newest such if that is None.

        `seen_at` is the ledger in which the value was seen, or None if none was found. Raises NotFoundError if there
        was no value, and NotIndexedError if missing ledgers could hide one. `what` names the value in the message.
        """

    def coverage(self, contract: str, first: int, last: int) -> ListCoverage:
        """Returns whether the append table holds all of these ledgers for the contract."""

    def page(
        self,
        paging: AsOfPaging,
        *,
        contract: str | None = None,
        party: Party | None = None,
        recent_first: bool = False,
        annotate: Callable[[Row], Row] | None = None,
    ) -> Listing:
        """Returns a page of keys, each with its row at `paging.ledger` and an `as_of_ledger`.

        Deleted keys are left out. Keys whose value is not known are named in `extra["not_indexed"]`.
        With `recent_first`, a first page that asks for no order has the most recently changed keys, and the pages
        after it go by key. `annotate` returns further fields for a row, and its time counts towards the page's limit.
        """


class RowFinder(Protocol):
    """Looks rows up for one request. A table that has not been created yet reads as empty."""

    def has_table(self, table: str) -> bool:
        """Returns whether the table has been created. That happens when it is first written."""

    def has_detail_table(self, table: str) -> bool:
        """Returns whether a table such as `trades` is the built-in one. An older plugin's table can have its name."""

    def find(self, table: str, columns: Sequence[str], **equal: Any) -> list[Row]:
        """Returns these columns of the stored rows that have the given values. A list means any one of its values.

        It does no paging, so the values must be those of the table's key or of an index.
        """

    def query(self, statement: str, *parameters: Any) -> list[Row]:
        """Runs read-only SQL on the tables' views, with `%s` for each parameter. Amounts come back as decimal text."""

    def contract_total(self, table: str, contract: str) -> ContractTotal | None:
        """Returns the sum of a latest table's `total_of` column over the contract's rows, however many they are.

        None means that the table has no totals yet. They are counted after a backfill or snapshot, or by the follower.
        """

    def first_ledger(self, table: str, contract: str) -> int | None:
        """Returns the ledger of the contract's oldest row in an append table, or None if it has no row."""

    def holds(self, table: str, contract: str, ledger: int) -> bool:
        """Returns whether the table holds the contract's rows of that ledger."""

    def indexed_ledgers(self, table: str, contract: str | None) -> Ranges:
        """Returns the ledgers that have gone into a table for the contract, or for any if that is None.

        A snapshot that gave a latest table every key counts as all the ledgers up to its checkpoint.
        """

    def newest_ledger(self, table: str) -> int | None:
        """Returns the newest ledger that the table stores, or has a snapshot of, for any contract. None means none."""

    def without_optional_inputs(self, table: str, contract: str | None) -> Ranges:
        """Returns the indexed ledgers that lack the table's optional inputs for the contract, or for any if None."""

    def wasm_hash(self, contract: str) -> str | None:
        """Returns the hash of the newest WASM that a contract is known to run, or None."""

    def table_settings(self, table: str) -> Mapping[str, str]:
        """Returns the settings that the table's rows were built with, by name, except those at their defaults."""

    def fetched_instances(self, contracts: Collection[str]) -> Mapping[str, FetchedInstance]:
        """Returns the instance entries that were fetched over RPC, for those of the contracts that have one."""


class TableReader(RowFinder, Protocol):
    """One request's read-only view of the database, which adds pages, histories and tokens to `RowFinder`."""

    def page(self, table: str, paging: Paging, *, contract: str | None = None, party: Party | None = None) -> Listing:
        """Returns a page of the table's rows, as `/tables/{table}` gives them."""

    def history(self, table: str, rules: KeyRules) -> History:
        """Returns the history of a latest table. Raises NotFoundError if the table has not been created."""

    def totals(
        self,
        table: str,
        *,
        by: Sequence[str] = (),
        every: Period | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        largest: str | None = None,
        limit: int = 1_000,
        **equal: Any,
    ) -> list[Row]:
        """Merges the rows of a rollup that have the given values, into one for each value of `by` and each period.

        A list means any one of its values. `every` is a unit from `minute` to `year`, or a timedelta. `since` and
        `until` are widened to whole periods. The rows come newest first, or with the `largest` of a measure first.
        Each has `by`, `bucket` if there are periods, the measures, and the `ledger` and `position` of the newest row
        that it counts.
        """

    def coverage(
        self, table: str, contract: str | None = None, *, since: datetime | None = None, until: datetime | None = None
    ) -> ListCoverage:
        """Returns whether the table holds every ledger between two times, for one contract or for all.

        Without `since` or `until`, that end is where the indexed ledgers end. For a rollup, or a view over one, the
        ledgers that it counted before retention dropped them are included.
        """

    def tokens(self, contracts: Iterable[str | None]) -> dict[str, Row]:
        """Returns the `name`, `symbol`, `decimals` and `asset` of those contracts that a `TokenSource` knows."""

    def is_asset(self, contract: str) -> bool:
        """Returns whether the contract is known to be a Stellar Asset Contract."""
