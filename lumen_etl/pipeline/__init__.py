"""Takes a range of ledgers from a source to committed rows. It imports neither Dagster nor Flask.

Start at `ingest.Pipeline.run`. It asks `plan` what is missing, and `chunk_writer` commits that one transaction at a
time. On the way, `batch` turns ledgers into frames, `transform` runs the plugins on them, and `encoding` prepares the
rows for PostgreSQL.
"""
