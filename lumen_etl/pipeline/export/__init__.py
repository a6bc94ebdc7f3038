"""Writes Parquet files, with manifests that list them: dumps of stored tables, and extracts of a source."""
