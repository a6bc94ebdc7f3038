-- One row for each token in each ledger in which it moved.
{{ config(
    materialized="incremental",
    incremental_strategy="append",
    indexes=[{"columns": ["ledger"]}],
    pre_hook="{{ delete_rewound_ledgers() }}",
    post_hook="{{ save_cursor() }}",
) }}

select ledger, ledger_closed_at, contract_id as token, count(*) as transfers, sum(amount) as volume
from {{ source("stellar", "transfers") }}
where {{ in_new_ledgers([source("stellar", "transfers")]) }}
group by 1, 2, 3
