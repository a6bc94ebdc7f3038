"""Holds the body of each command. `cli.main` declares their options, and imports one module here when it runs."""
