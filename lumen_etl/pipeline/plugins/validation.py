"""Checks the tables that plugins declare. Each check raises a PluginError that names the table and what to change.

An append table gets rows from events or storage changes, a latest table keeps the newest of those rows for each key,
and an extension adds rows to another plugin's append table. A rule is the function of an append table or an extension.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from lumen_etl.chain.addresses import is_contract
from lumen_etl.errors import PluginError
from lumen_etl.pipeline.raw_inputs import DETAIL_INPUTS, OPERATION_INPUTS, RAW_INPUTS
from lumen_etl.plugin.rollups import Rollup
from lumen_etl.plugin.tables import AppendTable, Extension, LatestTable, Rule, SeedRule
from lumen_etl.plugin.views import View
from lumen_etl.store.schema.columns import ORIGIN, Column
from lumen_etl.store.schema.kinds import ColumnKind
from lumen_etl.store.schema.tables import RAW_TABLES, SHARED_COLUMN_NAMES, TableSpec

# A function can take these by naming them as parameters, as well as any public append table.
INPUTS = (*RAW_INPUTS, *OPERATION_INPUTS, "network", "settings")

MAX_NAME_CHARS = 36
_NAME = re.compile(f"[a-z][a-z0-9_]{{0,{MAX_NAME_CHARS - 1}}}")
_ORIGIN_COLUMNS = {column.name for column in ORIGIN}
RESERVED_COLUMNS = SHARED_COLUMN_NAMES
RESERVED_COLUMNS |= {"tableoid", "xmin", "xmax", "cmin", "cmax", "ctid"}  # These are PostgreSQL's system columns.
# The detail tables are newer than some plugins, which keep their tables' names.
_RESERVED_TABLES = {*INPUTS, *(spec.name for spec in RAW_TABLES)} - {"settings", *DETAIL_INPUTS}


def check_names(tables: Iterable[AppendTable | LatestTable | Rollup | View], extensions: Iterable[Extension]) -> None:
    """Checks that no table or extension is declared twice, and that each table's name is allowed."""
    for (of, name), count in Counter((extension.of, extension.name) for extension in extensions).items():
        require(count == 1, of, f"two of its extensions are named {name}; rename one")
    for name, count in Counter(table.name for table in tables).items():
        require(count == 1, name, "two plugins declare it; rename one")
        require(_NAME.fullmatch(name), name, "a name is up to 36 of a-z, 0-9 and _, and starts with a letter")
        require(name not in _RESERVED_TABLES, name, "that name is reserved")


def check_appends(appends: dict[str, AppendTable], extensions: Iterable[Extension]) -> None:
    """Checks the columns, keys, indexes and functions of the append tables, and their extensions."""
    for table in appends.values():
        _check_append(table, appends)
    for extension in extensions:
        _check_extension(extension, appends)


def check_resolved(spec: TableSpec) -> None:
    """Checks what depends on the inputs of an append table."""
    names = {column.name for column in spec.declared_columns}
    require(spec.id_column not in names, spec.name, f"the column {spec.id_column} is added to it; leave it out")
    has_optional_columns = any(column.is_optional for column in spec.columns)
    problem = "an optional column needs an optional input, such as `transactions=None`"
    require(spec.optional_details or not has_optional_columns, spec.name, problem)


def check_latest(table: LatestTable, append_names: Collection[str]) -> None:
    """Checks that the latest table's append table is registered, and that its key and indexes suit that table."""
    require(table.of.name in append_names, table.name, f"{table.of.name} is not registered")
    require(table.key, table.name, "a latest table needs a key")
    _check_references(table, table.of.columns)
    newest_per = table.of.newest_per
    require(newest_per in ((), table.key), table.name, f"its key must be the `newest_per` of {table.of.name}")


def check_seed_rules(rules: Iterable[SeedRule], latests: Collection[str]) -> None:
    """Checks that each `seeds` function is for a latest table, and takes storage entries."""
    for rule in rules:
        label = f"{rule.of}, seeds function {rule.name}"
        require(rule.of in latests, label, f"there is no such latest table; the tables are {', '.join(latests)}")
        require("changes" in rule.inputs, label, "it must take changes")
        _check_rule(rule, label, ["changes", "network"])


def check_lookups(appends: Iterable[AppendTable], latests: Mapping[str, TableSpec]) -> None:
    """Checks that each lookup column and fill refers to a latest table with a suitable key and no lookups itself."""
    for table in appends:
        for lookup in table.lookups:
            within = latests.get(lookup.within)
            problem = f"{lookup.name} needs {lookup.within} to be a registered latest table with a one-column key"
            require(within and len(within.key) == 1 and not within.looked_up_tables, table.name, problem)
        keys = {*table.key, *(name for spec in latests.values() if spec.latest_of == table.name for name in spec.key)}
        addresses = {column.name for column in table.columns if column.kind == ColumnKind.ADDRESS} - keys
        for fill in table.fills:
            within = latests.get(fill.within)
            problem = (
                f"filled_from needs {fill.within} to be a registered latest table of addresses, keyed by contract_id"
            )
            is_suitable = within and within.key == ("contract_id",) and fill.sources and not within.looked_up_tables
            require(is_suitable, table.name, problem)
            problem = "filled_from must name Address columns that are in no key"
            require(fill.columns and addresses.issuperset(fill.columns), table.name, problem)


def check_column_names(table: str, names: Iterable[str]) -> None:
    """Checks that a table's own columns have distinct names, and ones that are allowed."""
    for name, count in Counter(names).items():
        require(count == 1, table, f"the column {name} is declared twice")
        require(_NAME.fullmatch(name), table, f"the column name {name!r} is not up to 36 of a-z, 0-9 and _")
        require(name not in RESERVED_COLUMNS, table, f"the column {name} is added to every table; leave it out")


def require(condition: object, table: str, problem: str) -> None:
    """Raises a PluginError that states the table's problem, unless the condition holds."""
    if not condition:
        raise PluginError(f"table {table}: {problem}")


def _check_append(table: AppendTable, appends: dict[str, AppendTable]) -> None:
    """Checks one append table's columns, function, key and indexes. `appends` has the tables it could take as input."""
    require(all(isinstance(c, Column) for c in table.columns), table.name, 'columns are written like Text("name")')
    check_column_names(table.name, [column.name for column in table.columns] + [each.name for each in table.lookups])
    _check_rule(table, table.name, [*INPUTS, *(name for name, other in appends.items() if not other.newest_per)])
    _check_references(table, table.columns)
    is_optional = [column.is_optional for column in table.columns]
    require(is_optional == sorted(is_optional), table.name, "its optional columns must come after the others")


def _check_references(table: AppendTable | LatestTable, columns: Iterable[Column]) -> None:
    """Checks that the table's key, indexes and lookups name only these columns, or those that every table has."""
    known = _ORIGIN_COLUMNS | {column.name for column in columns}
    others = [*table.newest_per, *(lookup.by for lookup in table.lookups)] if isinstance(table, AppendTable) else []
    for name in (*table.key, *others, *(name for index in table.indexes for name in index)):
        require(name in known, table.name, f"its key or an index names {name}, which is not one of its columns")
    require(all(table.indexes), table.name, "an index needs a column")


def _check_extension(extension: Extension, appends: dict[str, AppendTable]) -> None:
    """Checks that the extension's table exists, and that its function takes events and not storage changes."""
    label = f"{extension.of}, extension {extension.name}"
    require(extension.of in appends, label, f"there is no such append table; the tables are {', '.join(appends)}")
    require("events" in extension.inputs, label, "its function must take events")
    _check_rule(extension, label, [name for name in INPUTS if name != "changes"])


def _check_rule(rule: Rule, label: str, inputs: list[str]) -> None:
    """Checks a rule's version and contracts, and that its function takes only these `inputs`. Errors name `label`."""
    require(isinstance(rule.version, int) and rule.version > 0, label, "a version is a whole number from 1")
    for contract in rule.contracts:
        require(is_contract(contract), label, f"{contract!r} is not a contract address")
    for name in rule.inputs:
        require(name in inputs, label, f"there is no input {name}; the inputs are {', '.join(inputs)}")
