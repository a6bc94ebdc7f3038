"""Provides helpers for threads and for deferred imports."""
