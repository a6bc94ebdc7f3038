{# These macros keep an incremental model, which has a column named ledger, in step with Lumen ETL's tables. #}

{# Starts the model's transaction, and returns the condition that selects the ledgers to add. #}
{% macro in_new_ledgers(sources) %}
  {% if not execute %}{{ return("true") }}{% endif %}
  {% set ranges = run_query(begin_reading_changes(sources)) %}
  {# Literal bounds let PostgreSQL open only the partitions of these ledgers. #}
  (false {%- for first, last in ranges %} or ledger between {{ first }} and {{ last }}{% endfor %})
{% endmacro %}

{% macro begin_reading_changes(sources) %}
  {# Two runs at once would both add the same ledgers. The lock lasts until dbt closes the model's connection. #}
  select pg_advisory_lock(hashtext('{{ this }}'));
  commit;
  {# The model must see the rows as they are when the cursor is made, whatever is written or dropped meanwhile. #}
  begin isolation level repeatable read;
  lock table {{ sources | join(", ") }} in access share mode;
  create temporary table ledger_changes on commit drop as
  select * from lumen.ledger_changes(
    '{ {{ sources | map(attribute="identifier") | join(",") }} }',
    {% if is_incremental() %}
      (select saved_cursor from {{ target.schema }}.lumen_cursors where model = '{{ this }}')
    {% else %}
      null
    {% endif %}
  );
  select lower(span), upper(span) - 1 from ledger_changes, unnest(new_ledgers) as span
{% endmacro %}

{# The new ledgers are deleted too, in case the table has rows and its cursor was lost. #}
{% macro delete_rewound_ledgers() %}
  {% if is_incremental() %}
    delete from {{ this }} using ledger_changes, unnest(rewound_ledgers + new_ledgers) as span
    where ledger >= lower(span) and ledger < upper(span)
  {% endif %}
{% endmacro %}

{% macro save_cursor() %}
  insert into {{ target.schema }}.lumen_cursors select '{{ this }}', next_cursor from ledger_changes
  on conflict (model) do update set saved_cursor = excluded.saved_cursor
{% endmacro %}
