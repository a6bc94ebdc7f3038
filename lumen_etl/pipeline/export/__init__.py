"""Writes tables out as Parquet dumps."""
