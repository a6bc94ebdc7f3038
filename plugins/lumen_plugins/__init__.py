"""Holds the built-in plugins. They use only `lumen_etl.plugin` and its `api`, as anyone else's would.

A table's `fingerprint` is a digest of its function and the helpers that it calls, names included. After an edit that
changes no row, set it to what `lumen-etl plugins list` shows. Otherwise raise the table's `version` as well.
"""
