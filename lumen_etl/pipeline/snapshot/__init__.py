"""Loads a snapshot: runs the plugins on the entries of a history archive's checkpoint, and seeds the latest tables."""
