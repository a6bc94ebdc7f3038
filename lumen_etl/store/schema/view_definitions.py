"""Creates each table's view, and changes it in place so that users' views and grants on it survive."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from psycopg import errors, sql

from lumen_etl.chain.positions import INDEX_BITS, LAST_INDEX
from lumen_etl.store.interfaces.instance_rows import readable_rows
from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.ddl import column_value
from lumen_etl.store.schema.fills import with_filled_rows
from lumen_etl.store.schema.tables import TableSpec
from lumen_etl.store.schema.views import view_name

# Computes a row's id from its ledger and position, as `chain.positions.format_id` does.
_ROW_ID = sql.SQL(
    f"lpad(((ledger::int8 << 32) | (position >> {INDEX_BITS}))::text, 19, '0')"
    f" || '-' || lpad((position & {LAST_INDEX})::text, 10, '0')"
)
_PLACEHOLDER = "removed$"

# Selects the name of each column of a view, and the SQL for a null of the column's type and collation.
_NULL_COLUMNS = """
select attname::text, concat('null::', format_type(atttypid, atttypmod),
                             ' collate ' || nullif(attcollation, 0)::regcollation::text)
from pg_attribute where attrelid = to_regclass(%s) and attnum > 0 order by attnum"""

# Selects each grant on a view: the column or null for the whole view, the privilege, the role and the grant option.
_PRIVILEGES = """
select attname::text, privilege_type, case grantee when 0 then 'public' else grantee::regrole::text end, is_grantable
from (select null::name as attname, coalesce(relacl, acldefault('r', relowner)) as acl from pg_class
      where oid = %(view)s::regclass
      union all select attname, attacl from pg_attribute where attrelid = %(view)s::regclass) as lists,
     aclexplode(acl)"""


def create_view(connection: Connection, spec: TableSpec) -> None:
    _define_view(connection, spec, _expressions(spec), "create")


def describe_view(connection: Connection, spec: TableSpec) -> None:
    """Sets the comments on a table's view and its columns to their descriptions."""
    view = view_name(connection, spec)
    comments = [
        sql.SQL("comment on column {}.{} is {}").format(view, sql.Identifier(column.name), column.description)
        for column in spec.view_columns
    ]
    comments.append(sql.SQL("comment on view {} is {}").format(view, spec.description))
    connection.execute(sql.SQL("; ").join(comments))


@contextmanager
def changing_view(connection: Connection, spec: TableSpec, old: TableSpec, removed: Collection[str]) -> Iterator[None]:
    """Changes the view from `old` to `spec`, around a `with` block that alters the table.

    `removed` names the columns that go. PostgreSQL can add a column to a view, but removes one only by dropping the
    view. Where a user's view prevents that, the column stays as a null named `removed$N`, until a later change can drop
    the view.
    """
    view = view_name(connection, spec)
    exists = old.public and bool(_null_columns(connection, view))
    if exists:
        # This also locks the view before its table, which is the order in which readers lock them.
        for number, name in enumerate(_null_columns(connection, view), 1):
            if name in removed:
                renamed = map(sql.Identifier, (name, f"{_PLACEHOLDER}{number}"))
                connection.execute(sql.SQL("alter view {} rename {} to {}").format(view, *renamed))
        remaining = replace(
            old,
            columns=tuple(column for column in old.columns if column.name not in removed),
            lookups=tuple(lookup for lookup in old.lookups if lookup.name not in removed),
        )
        _replace_view(
            connection, remaining, {n: value for n, value in _expressions(remaining).items() if n not in removed}
        )
    yield
    if exists and not spec.public:
        connection.execute(sql.SQL("drop view {}").format(view))
    elif exists:
        has_placeholders = any(name.startswith(_PLACEHOLDER) for name in _null_columns(connection, view))
        if not (has_placeholders and _recreate_view(connection, spec)):
            _replace_view(connection, spec, _expressions(spec))
    elif spec.public:
        create_view(connection, spec)


def _null_columns(connection: Connection, view: sql.Identifier) -> dict[str, sql.Composable]:
    """Returns a typed null for each of the view's present columns, by name. It is empty if there is no view."""
    return {name: sql.SQL(null) for name, null in connection.execute(_NULL_COLUMNS, [view.as_string()])}


def _expressions(spec: TableSpec) -> dict[str, sql.Composable]:
    """Returns the SQL expression for each column that the table's view should have, by name."""
    filled = replace(spec, fills=())  # The view's FROM item has filled in the placeholders.
    values: dict[str, sql.Composable] = {
        column.name: sql.SQL(column.traits.view_sql).format(column_value(filled, column.name))
        for column in spec.view_columns
    }
    return values | {spec.id_column: sql.SQL('({}) collate "C"').format(_ROW_ID)}


def _options_clause(connection: Connection, view: sql.Identifier) -> str:
    """Returns the WITH clause for options such as `security_invoker`, which replacing a view would reset."""
    query = "select ' with (' || array_to_string(reloptions, ', ') || ')' from pg_class where oid = %s::regclass"
    return scalar(connection, query, [view.as_string()]) or ""


def _define_view(
    connection: Connection, spec: TableSpec, values: dict[str, sql.Composable], verb: str, options: str = ""
) -> None:
    """Defines the view with these columns. `verb` is `create` or `create or replace`."""
    columns = sql.SQL(", ").join(sql.SQL("{} as {}").format(value, sql.Identifier(n)) for n, value in values.items())
    connection.execute(
        sql.SQL("{} view {}{} as select {} from {} as {}").format(
            sql.SQL(verb),
            view_name(connection, spec),
            sql.SQL(options),
            columns,
            with_filled_rows(spec, readable_rows(spec)),
            sql.Identifier(spec.name),
        )
    )


def _replace_view(connection: Connection, spec: TableSpec, values: dict[str, sql.Composable]) -> None:
    """Replaces the view in place. Its present columns keep their order, and are null unless `values` has them."""
    view = view_name(connection, spec)
    _define_view(
        connection,
        spec,
        _null_columns(connection, view) | values,
        "create or replace",
        _options_clause(connection, view),
    )


def _recreate_view(connection: Connection, spec: TableSpec) -> bool:
    """Drops the view and creates it again with the same owner, options and privileges.

    Returns False, with nothing changed, if something depends on the view.
    """
    view, values = view_name(connection, spec), _expressions(spec)
    named = {"view": view.as_string()}
    privileges, options = connection.execute(_PRIVILEGES, named).fetchall(), _options_clause(connection, view)
    owner = scalar(connection, "select relowner::regrole::text from pg_class where oid = %(view)s::regclass", named)
    try:
        with connection.transaction():
            connection.execute(sql.SQL("drop view {}").format(view))
    except errors.DependentObjectsStillExist:
        return False
    _define_view(connection, spec, values, "create", options)
    connection.execute(sql.SQL("alter view {} owner to {}").format(view, sql.SQL(owner)))
    # Default privileges may have granted something that the user had revoked from the old view.
    for role in {role for _, _, role, _ in connection.execute(_PRIVILEGES, named)}:
        connection.execute(sql.SQL("revoke all on {} from {}").format(view, sql.SQL(role)))
    for column, privilege, role, is_grantable in privileges:
        if column is None or column in values:
            connection.execute(
                sql.SQL("grant {} {} on {} to {}" + " with grant option" * is_grantable).format(
                    sql.SQL(privilege),
                    sql.SQL("({})").format(sql.Identifier(column)) if column else sql.SQL(""),
                    view,
                    sql.SQL(role),
                )
            )
    return True
