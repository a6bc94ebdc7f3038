"""Reads an extract: the raw inputs of a range of ledgers, as Parquet files. `pipeline.export` writes them."""
