"""Reads the states of partitions and checks in the way that Dagster's UI does."""

from lumen_etl.orchestration.names import NO_PREFIX
from lumen_etl.orchestration.storage import open_instance


def partition_states(instance, asset):
    """Returns "MATERIALIZED", "FAILED", "IN_PROGRESS" or None for each listed partition, by its first ledger."""
    keys = instance.get_dynamic_partitions(NO_PREFIX.partitions)
    states = instance.get_status_by_partition(NO_PREFIX.asset_key(asset), keys, NO_PREFIX.partitions_def) or {}
    return {int(key[:10]): states.get(key) and states[key].value for key in keys}


def partitions_in_state(site, asset, state):
    with open_instance(site.settings()) as instance:
        return [first for first, found in partition_states(instance, asset).items() if found == state]
