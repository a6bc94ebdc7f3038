"""Runs the pipeline under Dagster, and shows in Dagster's UI what the database holds."""
