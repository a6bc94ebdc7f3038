"""Writes tables out as dumps: Parquet files, with a signed manifest that lists them."""
