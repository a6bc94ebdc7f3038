"""Implements the `lumen-etl` command line. Start reading at `main`."""
