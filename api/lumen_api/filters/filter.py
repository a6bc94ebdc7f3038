"""Turns the filters that a caller gives for one table into SQL, and into a test of rows that are already in memory.

A *locator* is an index from a transaction, topic or address to the ledgers that have it. A *latest table* keeps only
the newest row for each key.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from lumen_api.filters import clauses, json_values, values
from lumen_api.filters.clauses import Clause
from lumen_api.filters.fields import FilterField, Operator, fields_of, muxed_id_column
from lumen_api.http.errors import BadRequestError, to_api_error
from lumen_api.http.parameters import json_object, unknown_name
from lumen_api.http.replies import Row
from lumen_etl.chain.addresses import is_muxed_account, split_muxed
from lumen_etl.chain.ranges import Ranges
from lumen_etl.store.coverage import headers, rewinds
from lumen_etl.store.coverage.rewinds import RewindKind, RewindTarget
from lumen_etl.store.postgres.database import Connection
from lumen_etl.store.read.selection import Selection
from lumen_etl.store.schema.columns import Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import LEDGERS, TRADES, TableSpec

_TRADED_TOKENS = ("sell_token", "buy_token")
_IDS_WITHOUT_CONTRACT = (TRADES.id_column, LEDGERS.id_column)


class Filter:
    """Selects rows of one table. A row must match every name, and any one of the values that a name is given.

    It can be applied in two ways that agree: `selection` finds the rows in the database, and `matches` tests a row that
    has been read. Only `param` needs both, because SQL cannot decide it.
    """

    def __init__(
        self,
        spec: TableSpec,
        wanted: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        *,
        contract: str | None = None,
        label: str | None = None,
        other_names: Collection[str] = (),
        is_stored: bool = False,
    ) -> None:
        """Parses `wanted`, which maps filter names to values. Raises `BadRequestError` for any that is not valid.

        `contract` is the one in the route's path. `other_names` are the route's other parameters, which an error
        suggests for an unknown name. A filter that `is_stored` was accepted earlier, so a value that can never match is
        kept and not refused.
        """
        self.spec, self.label, self._is_stored = spec, label, is_stored
        self.contracts = frozenset[str]()
        """The contracts that the rows must be about, and so must be indexed. An empty set means every contract."""
        self.traded_tokens: list[frozenset[str]] = []
        """The tokens that filters name for either side of a trade. It is enough that one of the sets is indexed."""
        self.party: str | None = None
        """The address that `require_party` was given."""
        self.search = Selection(spec)
        """The part of `selection` that needs no query: the contracts, ledger bounds, SQL and locator terms."""
        self.clauses: list[Clause] = []
        self.params: list[list[dict[str, Any]]] = []
        """For each filter on event parameters, its alternatives. An event must match one of them."""
        self.rewind_targets = {RewindTarget(spec.name)}
        """The targets under which rewinds that can change its rows are logged."""
        self.bounds: dict[tuple[str, Operator], Any] = {}
        """The tightest lower and upper bound on each column."""
        self._times: list[Sequence[datetime]] = []
        if contract:
            self._require_contracts(frozenset([contract]))
        if pairs := list(wanted.items() if isinstance(wanted, Mapping) else wanted):
            self._add_all(pairs, other_names)

    @property
    def columns(self) -> frozenset[str]:
        """The names of the columns that the filter tests."""
        return frozenset[str]().union(*(clause.columns for clause in self.clauses))

    def matches(self, row: Row) -> bool:
        return all(clause.test(row) for clause in self.clauses)

    def selection(self, connection: Connection) -> Selection:
        """Returns a new `Selection` of the matching rows. It queries the database to turn times into ledgers."""
        selection = replace(self.search, conditions=[*self.search.conditions], terms=[*self.search.terms])
        if self.bounds:
            since, until = (self.bounds.get(("ledger_closed_at", end)) for end in (Operator.AT_LEAST, Operator.AT_MOST))
            selection.narrow(*headers.ledgers_between(connection, since, until))
        for times in self._times:
            spans = (headers.ledgers_between(connection, time, time) for time in times)
            selection.narrow_to(Ranges((first or 0, last or selection.span.last) for first, last in spans))
        return selection

    def selection_by(self, columns: Collection[str]) -> Selection:
        """Returns a selection by the contracts and the filters on `columns` alone, so it can find extra rows."""
        conditions = [
            clause.condition for clause in self.clauses if clause.condition and clause.columns.issubset(columns)
        ]
        return Selection(self.spec, self.search.contract, self.search.several_contracts, conditions=conditions)

    def require_party(self, columns: Sequence[str], address: str) -> None:
        """Adds the condition that at least one of `columns` holds the address."""
        self.party = address
        if is_muxed_account(address):
            columns = [name for name in columns if muxed_id_column(self.spec, name)] or columns
            try:
                self._check_muxed(columns[0], address)
            except ValueError as error:
                raise BadRequestError(str(error)) from None
        self._add(
            clauses.either([clauses.address(self.search, Column(c, ColumnKind.ADDRESS), [address]) for c in columns])
        )

    def require_any_param(self, alternatives: Sequence[dict[str, Any]]) -> None:
        """Adds the condition that an event's parameters match at least one of the alternatives."""
        self.rewind_targets.add(rewinds.ENRICHMENT)
        self.params.append(list(alternatives))
        self._add(clauses.either([clauses.param(self.search, wanted) for wanted in alternatives]))

    def require_bound(self, field: FilterField, bound: Any) -> None:
        """Adds a lower or upper bound on a column, and raises if that leaves its range reversed."""
        (operator, column), name = field, field.column.name
        is_least = operator == Operator.AT_LEAST
        self.bounds[name, operator] = (max if is_least else min)(bound, self.bounds.get((name, operator), bound))
        least, most = (self.bounds.get((name, end)) for end in (Operator.AT_LEAST, Operator.AT_MOST))
        if least is not None and most is not None and least > most:
            raise BadRequestError(f"the range of {name} is reversed")
        clause = clauses.bounded(self.spec, column, bound, is_least=is_least)
        if name == "ledger":
            self.search.narrow(least, most)
        # A bound on time becomes a bound on ledgers, so it needs no SQL. A latest table is the exception, because its
        # rows outlive the ledger headers that map times to ledgers.
        is_implied = name == "ledger" or (name == "ledger_closed_at" and not self.spec.latest_of)
        self._add(clause._replace(condition=None) if is_implied else clause)

    def _add(self, clause: Clause) -> None:
        self.clauses.append(clause)
        self.search.conditions += [clause.condition] if clause.condition else []
        self.search.terms += clause.terms

    def _add_all(self, pairs: list[tuple[str, Any]], other_names: Collection[str]) -> None:
        """Adds a condition for each name and value, and raises BadRequestError for an unknown name or a bad value.

        `other_names` are the route's other parameters, which the error may suggest.
        """
        fields = fields_of(self.spec)
        for name, _ in pairs:
            if name not in fields:
                raise BadRequestError(unknown_name(f"{self.spec.name} has no filter", name, [*fields, *other_names]))
        # The contracts come first, since locators' keys depend on them.
        for name, given in sorted(pairs, key=lambda pair: fields[pair[0]].column.name != "contract_id"):
            try:
                self._require(fields[name], values.listed(name, given))
            except ValidationError as error:
                raise BadRequestError(f"{name}: {to_api_error(error)}") from None
            except ValueError as error:
                raise BadRequestError(f"{name}: {error}") from None

    def _require(self, field: FilterField, given: list[Any]) -> None:
        """Adds the condition for one filter name and its values. Raises ValueError if they are not valid."""
        operator, column = field
        if len(given) > 1 and not operator.takes_several:
            raise ValueError("expected one value")
        match operator:
            case Operator.EQUALS:
                self._require_equal(column, given)
            case Operator.AT_LEAST | Operator.AT_MOST:
                self.require_bound(field, values.parse(column, given[0]))
            case Operator.TOPIC:
                self._add(clauses.topic(self.search, int(column.name[-1]), _all_interpretations(given)))
            case Operator.PARAM:
                self.require_any_param([one if isinstance(one, dict) else json_object(str(one)) for one in given])
            case Operator.SUCCESSFUL_ONLY if values.parse(column, given[0]):
                self._require_equal(fields_of(self.spec)["in_successful_call"].column, [True])

    def _require_equal(self, column: Column, given: list[Any]) -> None:
        """Adds the condition that the column equals one of the values, and narrows the ledgers where that allows."""
        if column.name == self.spec.id_column:
            positions = list(map(values.parse_row_id, given))
            self.search.narrow_to(Ranges.of(ledger for ledger, _ in positions))
            return self._add(clauses.with_id(self.spec, positions))
        if column.traits.is_json:
            return self._add(clauses.equal_json(self.spec, column, _all_interpretations(given)))
        wanted = [values.parse(column, value) for value in given]
        for value in () if self._is_stored else wanted:
            values.check_possible(self.spec, column, value)
            if column.kind == ColumnKind.ADDRESS and is_muxed_account(value):
                self._check_muxed(column.name, value)
        if column.name == "contract_id":
            return self._require_contracts(frozenset(wanted))
        if column.name == "ledger":
            self.search.narrow_to(Ranges.of(wanted))
        elif self.spec == TRADES and column.name in _TRADED_TOKENS:
            self.traded_tokens.append(frozenset(wanted))
        elif column.name == "ledger_closed_at":
            self._times.append(wanted)
        elif column.name in self.spec.filled_columns or any(lookup.name == column.name for lookup in self.spec.lookups):
            self.rewind_targets.add(RewindTarget(self.spec.name, RewindKind.COLUMN, column.name))
        return self._add(
            (clauses.address if column.kind == ColumnKind.ADDRESS else clauses.equal)(self.search, column, wanted)
        )

    def _require_contracts(self, named: frozenset[str]) -> None:
        """Narrows the contracts to those in `named`. Raises ValueError if that leaves none."""
        is_built_without_contracts = self.spec.id_column in _IDS_WITHOUT_CONTRACT and self.spec not in (TRADES, LEDGERS)
        if is_built_without_contracts and not self._is_stored:
            raise BadRequestError(f"the rows of {self.spec.name} belong to no contract; filter by one of its columns")
        if not (contracts := named & (self.contracts or named)):
            raise ValueError("names none of the contracts that are asked for elsewhere in the request")
        self.contracts = contracts
        if self.spec == TRADES:  # A trade belongs to no contract, so it counts as a row of both its tokens.
            sides = (Column(name, ColumnKind.ADDRESS) for name in _TRADED_TOKENS)
            return self._add(clauses.either([clauses.equal(self.search, side, sorted(contracts)) for side in sides]))
        is_one = len(contracts) == 1
        self.search.contract = min(contracts) if is_one else None
        self.search.several_contracts = frozenset() if is_one else contracts
        return self._add(Clause(frozenset(["contract_id"]), lambda row: row["contract_id"] in contracts, None))

    def _check_muxed(self, column: str, address: str) -> None:
        """Raises ValueError if the table has no muxed id for this column, so that an `M…` address could never match."""
        if not muxed_id_column(self.spec, column):
            raise ValueError(
                f"{self.spec.name} records no muxed id for {column}; ask for the account, {split_muxed(address)[0]}"
            )


def _all_interpretations(given: list[Any]) -> list[Any]:
    return [interpretation for value in given for interpretation in json_values.interpretations_of(value)]
