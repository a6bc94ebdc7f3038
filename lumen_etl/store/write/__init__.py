"""Writes rows to append tables and latest tables, together with their coverage."""
