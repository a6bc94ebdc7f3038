"""Talks to PostgreSQL: the private server, connections, locks, notifications and the binary format."""
