"""Presents a table's filters as the arguments of a GraphQL field."""

import re
from collections.abc import Collection
from typing import NamedTuple

from lumen_api.filters import fields_of
from lumen_api.http.errors import BadRequestError
from lumen_api.http.replies import Row
from lumen_etl.store.schema.tables import TableSpec

_PAGING = ("first", "after", "order", "sort", "limit", "offset")
_BOUND_TYPES = {"from_ledger": "Int", "to_ledger": "Int", "since": "DateTime", "until": "DateTime"}


def camel(name: str) -> str:
    """Returns a name in camelCase.

    Only an underscore before a letter is removed, so that two names never become one.
    """
    return re.sub("_([a-z])", lambda match: match[1].upper(), name)


class _Argument(NamedTuple):
    filter_name: str
    type: str
    takes_several: bool


class FilterArguments:
    """The GraphQL arguments for one table's filters. `str()` gives their declarations for the schema.

    A filter has two arguments, such as `toAddr` for one value and `toAddrIn` for a list, because a variable of one type
    does not fit the other.
    """

    def __init__(self, spec: TableSpec | None, taken: Collection[str] = ()) -> None:
        """Leaves out the filters in `taken`, for which the field already has arguments.

        Without a table there are none.
        """
        fields = {} if spec is None else fields_of(spec)
        fields = {name: field for name, field in fields.items() if name not in (*_PAGING, *taken)}
        self._arguments: dict[str, _Argument] = {}
        for name, field in fields.items():
            kind = _BOUND_TYPES.get(name) or field.column.traits.graphql_type
            self._arguments[camel(name)] = _Argument(name, kind, takes_several=False)
        for name, field in fields.items():
            if field.operator.takes_several and name not in _BOUND_TYPES:
                several = _Argument(name, f"[{self._arguments[camel(name)].type}!]", takes_several=True)
                self._arguments.setdefault(f"{camel(name)}In", several)

    @property
    def types(self) -> dict[str, str]:
        """The GraphQL type of each argument, by name."""
        return {name: argument.type for name, argument in self._arguments.items()}

    def wanted(self, given: Row) -> Row:
        """Returns the filters among the arguments that a field was given, under the filters' names.

        Null is no filter.
        """
        wanted: Row = {}
        for name, value in given.items():
            if value is not None and (argument := self._arguments.get(name)):
                if argument.filter_name in wanted:
                    raise BadRequestError(f"give {camel(argument.filter_name)} one value or a list, not both")
                is_as_given = argument.takes_several or argument.filter_name in _BOUND_TYPES
                wanted[argument.filter_name] = value if is_as_given else [value]
        return wanted
