"""Finds and repairs the places where the database disagrees with itself."""
