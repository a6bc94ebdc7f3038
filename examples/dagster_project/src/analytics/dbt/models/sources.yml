sources:
  - name: stellar  # This is the key prefix, so that dagster-dbt links each table to its asset.
    schema: "{{ env_var('DATABASE_SCHEMA', 'public') }}"
    tables:
      - name: transfers
