"""Writes the source of a new plugin, for `plugins new`."""
