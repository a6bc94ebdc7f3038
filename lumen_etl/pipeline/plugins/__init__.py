"""Finds and loads plugins, checks their tables, and works out each table's version."""
