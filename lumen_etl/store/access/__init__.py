"""Stores API keys and the server's own signing and encryption keys."""
