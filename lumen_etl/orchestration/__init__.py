"""Dagster assets, partitions and checks over the pipeline."""
