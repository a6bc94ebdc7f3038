"""Describes tables, and creates, alters and drops them and their views."""
