"""Adds what a team's own Dagster project needs: its key prefix, and a function that says which ledgers changed."""

from alembic import op

revision = "0012"
down_revision = "0011"

KEY_PREFIXES = """
create table lumen.dagster_instances (
    instance_id text primary key,
    key_prefix text[] not null
);
comment on table lumen.dagster_instances is 'The prefix of our asset keys in each Dagster instance that has them.';
"""

# A cursor is JSON with the database's id, the id of the newest rewind, and each table's stored and pruned ledgers.
# The function is STABLE, so that all of its queries see one snapshot. It runs with its owner's rights, so that a
# caller needs no grant on the bookkeeping tables.
LEDGER_CHANGES = """
create function lumen.ledger_changes(
    tables text[],
    saved_cursor text,
    out new_ledgers int4multirange,
    out rewound_ledgers int4multirange,
    out missed_ledgers int4multirange,
    out next_cursor text
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
    nothing constant int4multirange = '{}';
    everything constant int4multirange = '{[2,2147483647)}';
    database_id constant text = (select id from lumen.identity);
    generation constant int8 = (select coalesce(max(id), 0) from lumen.rewinds);
    saved jsonb;
    saved_generation int8;
    one_table text;
    spec jsonb;
    next_tables jsonb = '{}';
    is_reset bool = false;
    -- These describe one table: now, and when the cursor was made.
    stored int4multirange;
    pruned int4multirange;
    was_stored int4multirange;
    was_pruned int4multirange;
    rewinds int4multirange;
    -- These add up all the tables.
    readable int4multirange = nothing;
    reported int4multirange = nothing;
    changed int4multirange = nothing;
    incomplete int4multirange = nothing;
begin
    if coalesce(cardinality(tables), 0) = 0 then
        raise invalid_parameter_value using message = 'name at least one table';
    end if;
    if saved_cursor is not null then
        begin
            saved = saved_cursor::jsonb;
            saved_generation = saved ->> 'generation';
        exception when data_exception then
            saved_generation = null;
        end;
        if saved_generation is null then
            raise invalid_parameter_value using message = 'that is not a cursor from lumen.ledger_changes';
        elsif saved ->> 'database' is distinct from database_id then
            raise invalid_cursor_state using message =
                'the cursor is from another database; delete the rows that were built with it, and pass no cursor';
        end if;
    end if;

    foreach one_table in array tables loop
        spec = (select declaration from lumen.tables where name = one_table and declaration['public']::bool);
        if spec is null then
            raise undefined_table using message = format('Lumen ETL has no table named %L', one_table);
        elsif spec ->> 'latest_of' is not null then
            raise wrong_object_type using message = format(
                '%s keeps only the newest row of each key; name a table of history, such as the one it is built from',
                one_table
            );
        end if;
        stored = (select coalesce(range_agg(ledgers), nothing) from lumen.coverage where table_name = one_table);
        pruned = (select coalesce(range_agg(ledgers), nothing) from lumen.pruned where table_name = one_table);
        was_stored = coalesce(saved #>> array['tables', one_table, 'stored'], '{}');
        was_pruned = coalesce(saved #>> array['tables', one_table, 'pruned'], '{}');
        next_tables = next_tables
            || jsonb_build_object(one_table, jsonb_build_object('stored', stored::text, 'pruned', pruned::text));

        -- A rewind may name a column of the view that is computed on reading. Only the API has events.enriched.
        select coalesce(range_agg(int4range(ledger, last_ledger + 1)), nothing),
               is_reset or coalesce(bool_or(int4range(ledger, last_ledger + 1) @> everything), false)
        into rewinds, is_reset
        from lumen.rewinds
        where id > saved_generation and substring(table_name from '^[^.:]+') = one_table
          and table_name <> 'events.enriched';

        readable = readable + stored;
        reported = reported + was_stored + was_pruned;
        changed = changed
            + (stored - was_stored)
            + rewinds * (was_stored + was_pruned)
            + (pruned - was_pruned - was_stored)  -- Stored and then pruned, between the two calls.
            + (pruned - was_pruned) * stored  -- Pruned and then stored again.
            + (was_stored + was_pruned - stored - pruned);  -- Lost when an older backup was restored.
        if saved_generation > generation then  -- That backup may also have undone a rewind.
            changed = changed + stored;
        end if;

        -- In these ledgers, retention has dropped some contract's rows, and no backfill has stored them again.
        incomplete = incomplete + (
            select coalesce(range_agg(dropped.ledgers - coalesce(again.ledgers, nothing)), nothing)
            from lumen.pruned as dropped, lateral (
                select range_agg(ledgers) as ledgers from lumen.coverage
                where table_name = one_table and contract_id in ('*', dropped.contract_id)
            ) as again
            where dropped.table_name = one_table
        );
    end loop;

    if is_reset then
        new_ledgers = readable;
        rewound_ledgers = everything;
        missed_ledgers = incomplete - readable;
    else
        -- The caller keeps its rows of incomplete ledgers, because it could not build them again.
        rewound_ledgers = changed * reported - incomplete;
        new_ledgers = (changed - reported + rewound_ledgers) * readable;
        missed_ledgers = case when saved is null then nothing else changed - new_ledgers - rewound_ledgers end;
    end if;
    next_cursor = jsonb_build_object('database', database_id, 'generation', generation, 'tables', next_tables);
end $$;
comment on function lumen.ledger_changes is
    'Since the cursor: the ledgers to read, those whose copies to delete first, and those that retention took unread.';
"""


def upgrade() -> None:
    op.execute(KEY_PREFIXES)
    op.get_bind().exec_driver_sql(LEDGER_CHANGES.replace("%", "%%"))  # `op.execute` takes `:name` for a parameter.
