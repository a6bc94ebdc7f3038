"""An example of a Dagster project that builds on Lumen ETL."""
