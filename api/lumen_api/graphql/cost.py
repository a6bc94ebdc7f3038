"""Refuses a GraphQL query that is too deep or asks for too much, before any of it runs.

A query's *cost* is roughly the number of rows that it can return.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphql import (
    FieldNode,
    FragmentSpreadNode,
    GraphQLError,
    InlineFragmentNode,
    OperationDefinitionNode,
    SelectionSetNode,
    ValidationRule,
    value_from_ast_untyped,
)

from lumen_api.backend import backend
from lumen_api.http.parameters import MAX_LIMIT
from lumen_api.reader import Reader
from lumen_etl.plugin.api import GraphQLField
from lumen_etl.store.postgres.database import scalar

MAX_FIRST = 200
_FIELDS_PER_UNIT = 40  # A row costs 1, and more if it is asked for under many aliases.
_LEAST_COST = 10
_CONTRACT_FIELDS = 4
# Introspection is limited by how many of these list fields it nests, and not by its depth. The standard introspection
# query is deeper than any other needs to be, but nests few of them.
_FANS_OUT = {"types", "fields", "inputFields", "interfaces", "possibleTypes"}
_MAX_FAN_OUT, _INTROSPECTION_COST = 3, 200


class _Size(NamedTuple):
    """The measures of one part of a query."""

    depth: int = 0
    fields: int = 0
    fan_out: int = 0
    """How deeply the list fields of introspection are nested."""
    cost: int = 0
    """What these fields would cost at the top level of a query. It is ignored at any other level."""


def page_size(requested: Any, default: int, highest: int) -> int:
    """Returns the number of rows for a `first` or `limit` argument.

    A value that is not an integer counts as `highest`.
    """
    if isinstance(requested, int):
        return min(max(requested, 1), highest)
    return default if requested is None else highest


def _count_contracts(reader: Reader) -> int:
    query = "select count(*) from lumen.contracts"
    return reader.cached("contract count", lambda: int(scalar(reader.connection, query)))


def _contracts_cost(arguments: Mapping[str, Any], fields: int) -> int:
    """Returns the cost of the `contracts` field, which lists every contract if it has no arguments.

    Its rows are small, so they are priced by the number of their fields.
    """
    if any(isinstance(value, int | str) for value in arguments.values()):
        rows = page_size(arguments.get("limit"), 100, MAX_LIMIT)
    else:
        rows = backend().db.read(_count_contracts)
    return rows * max(fields, _CONTRACT_FIELDS) // _FIELDS_PER_UNIT


def cost_rule(max_depth: int, max_cost: int, given: Mapping[str, Any]) -> type[ValidationRule]:
    """Returns a validation rule that enforces the two limits. `given` holds the values of the query's variables."""
    plugin_fields = backend().db.extensions.of_kind(GraphQLField)
    row_limits = {field.name: (field.default_rows, field.max_rows) for field in plugin_fields}

    class Cost(ValidationRule):
        def enter_operation_definition(self, node: OperationDefinitionNode, *_: Any) -> None:
            declared = node.variable_definitions or ()
            defaults = {
                d.variable.name.value: value_from_ast_untyped(d.default_value) for d in declared if d.default_value
            }
            self._variables, self._fragments = {**defaults, **given}, dict[str, _Size]()
            size = self._measure(node.selection_set)
            if size.depth > max_depth or size.fan_out > _MAX_FAN_OUT:
                self.report_error(GraphQLError(f"the query is nested deeper than the limit of {max_depth}"))
            elif size.cost > max_cost:
                advice = "ask for fewer rows with `first` or `limit`"
                self.report_error(GraphQLError(f"the query costs {size.cost}, over the limit of {max_cost}; {advice}"))

        def _measure(self, selections: SelectionSetNode | None) -> _Size:
            """Returns the size of sibling fields: their greatest depth, and the sum of their fields and costs."""
            sizes = [self._measure_node(node) for node in selections.selections] if selections else []
            depths, fields, fans, costs = zip(_Size(), *sizes, strict=True)
            return _Size(max(depths), sum(fields), max(fans), sum(costs))

        def _measure_node(self, node: Any) -> _Size:
            """Returns the size of one field or fragment. A named fragment is measured only once."""
            if isinstance(node, InlineFragmentNode):
                return self._measure(node.selection_set)
            name = node.name.value
            if isinstance(node, FragmentSpreadNode):
                if name not in self._fragments and (fragment := self.context.get_fragment(name)):
                    self._fragments[name] = _Size()  # A cycle is another rule's to report.
                    self._fragments[name] = self._measure(fragment.selection_set)
                return self._fragments.get(name, _Size())
            assert isinstance(node, FieldNode)
            inner = self._measure(node.selection_set)
            if name in ("__schema", "__type"):
                return _Size(1, 1, inner.fan_out, _INTROSPECTION_COST + inner.fields)
            arguments = {a.name.value: value_from_ast_untyped(a.value, self._variables) for a in node.arguments or ()}
            if name == "contracts":
                cost = _contracts_cost(arguments, inner.fields)
            else:
                default, highest = row_limits.get(name, (20, MAX_FIRST))
                rows = page_size(arguments.get("first", arguments.get("limit")), default, highest)
                cost = rows * (1 + inner.fields // _FIELDS_PER_UNIT)
            cost = max(cost, _LEAST_COST) if inner.fields else 0
            return _Size(inner.depth + 1, inner.fields + 1, inner.fan_out + (name in _FANS_OUT), cost)

    return Cost
