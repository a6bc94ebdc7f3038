"""Applies each save of a plugin while `lumen-etl dev` runs."""
