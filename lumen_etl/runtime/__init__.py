"""Helpers for threads and for deferred imports."""
