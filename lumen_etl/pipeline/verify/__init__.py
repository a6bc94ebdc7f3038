"""Verifies stored data and repairs it."""
