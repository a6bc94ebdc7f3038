"""Finds the views, indexes and other objects that users have built on our tables."""

from collections.abc import Collection
from typing import NamedTuple

from lumen_etl.store.postgres.database import Connection, scalar
from lumen_etl.store.schema.views import view_schema

# A view depends on a table through its rule, so the rule stands for the view. Our own indexes are named `table$...`,
# and a segment's part of a partitioned index is not worth naming beside the index itself. A plugin's view is remade
# when a column changes, so it stands only in the way of dropping a table.
_DEPENDENTS = """
with ours as (select pg_class.oid, relname, relkind from pg_class join pg_namespace on pg_namespace.oid = relnamespace
              where nspname = 'lumen_rows' and relname = any(%(relations)s::name[])
                 or nspname = %(views)s and relkind = 'v' and relname = any(array(
                        select coalesce(nullif(declaration->>'view', ''), name)::name
                        from (table lumen.tables union all table lumen.views) as declared
                        where name::name = any(%(relations)s::name[]))))
select distinct object.type || ' ' || object.identity
from pg_depend join ours on (refclassid, refobjid) = ('pg_class'::regclass, ours.oid)
left join pg_attribute on (attrelid, attnum) = (refobjid, refobjsubid)
left join pg_rewrite on (classid, objid) = ('pg_rewrite'::regclass, pg_rewrite.oid)
left join pg_class as index on (classid, objid) = ('pg_class'::regclass, index.oid),
pg_identify_object(case when ev_class is null then classid else 'pg_class'::regclass end,
                   coalesce(ev_class, objid), 0) as object
where case when %(columns)s::name[] is null then deptype = 'n' and classid <> 'pg_constraint'::regclass
           else attname = any(%(columns)s::name[]) end
  and (ev_class is null or ev_class not in (select oid from ours))
  and (%(columns)s::name[] is null or not exists (select from lumen.views
                                                  where to_regclass(format('lumen_rows.%%I', name)) = ev_class))
  and (index.oid is null or not (index.relispartition or starts_with(index.relname, ours.relname || '$')))
order by 1"""


def dependents(connection: Connection, relations: Collection[str], columns: Collection[str] | None = None) -> list[str]:
    """Returns the type and name of each user's object that depends on these tables, segments and views.

    With `columns`, those are the objects that would be lost with the columns. Without, they are the objects that keep
    the relations themselves from being dropped.
    """
    parameters = {"relations": list(relations), "views": view_schema(connection)}
    rows = connection.execute(_DEPENDENTS, parameters | {"columns": None if columns is None else list(columns)})
    return [name for (name,) in rows]


_IS_REPLACEABLE = """
select (old.relowner, old.relacl::text, old.reloptions, old.reltablespace, old.relreplident, old.relrowsecurity)
       is not distinct from
       (new.relowner, new.relacl::text, new.reloptions, new.reltablespace, new.relreplident, new.relrowsecurity)
   and not exists (select from pg_attribute where attrelid = old.oid and attacl is not null)
   and not exists (select from pg_publication_tables where (schemaname, tablename) = ('lumen_rows', old.relname))
   and not exists (
       select from pg_depend where (refclassid, refobjid) = ('pg_class'::regclass, old.oid) and deptype <> 'i'
       and classid <> 'pg_attrdef'::regclass and (classid, objid) not in (
           select tableoid, oid from pg_class where relkind = 'i' and starts_with(relname, old.relname || '$')
           union all select tableoid, oid from pg_constraint where conrelid = old.oid and contype = 'n'
           union all select tableoid, oid from pg_trigger where tgrelid = old.oid and starts_with(tgname, 'totals$')
           union all select tableoid, oid from pg_rewrite
                     where ev_class = to_regclass(format('%%I.%%I', %(views)s::text, old.relname))))
from pg_class as old, pg_class as new
where (old.relnamespace, old.relname, new.relnamespace, new.relname)
    = ('lumen_rows'::regnamespace, %(old)s::name, 'lumen_rows'::regnamespace, %(new)s::name)"""


def is_replaceable(connection: Connection, table: str, replacement: str) -> bool:
    """Returns whether a new table can take a latest table's place with nothing lost.

    It cannot if anything but the table's own view, indexes and triggers depends on it, or if it has been given grants,
    options or a publication.
    """
    parameters = {"old": table, "new": replacement, "views": view_schema(connection)}
    return bool(scalar(connection, _IS_REPLACEABLE, parameters))


class UserIndex(NamedTuple):
    """An index that a user made. It is partitioned if it is on the whole table and not on one segment."""

    name: str
    is_partitioned: bool
    is_unique: bool
    definition: str
    """The index's CREATE INDEX statement, from USING onwards."""


def user_indexes(connection: Connection, table: str, segment: str | None) -> list[UserIndex]:
    """Returns the indexes that users have put on a partitioned table, or directly on the segment named."""
    rows = connection.execute(
        r"""select index.relname::text, index.relkind = 'I', indisunique,
                   substring(pg_get_indexdef(indexrelid) from ' ON (?:ONLY )?\S+ (USING .*)$')
            from pg_index join pg_class as index on index.oid = indexrelid
            join pg_class as indexed on indexed.oid = indrelid
            where indexed.relname in (%s::name, %s::name) and indexed.relnamespace = 'lumen_rows'::regnamespace
              and not index.relispartition and not starts_with(index.relname, indexed.relname || '$')
              and (indisvalid or index.relkind = 'I')
              and not exists (select from pg_constraint where conindid = indexrelid)""",
        [table, segment],
    )
    return [UserIndex(*row) for row in rows]
