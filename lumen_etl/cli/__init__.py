"""The `lumen-etl` command."""
