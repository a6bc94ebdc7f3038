"""Loads and validates the settings."""
