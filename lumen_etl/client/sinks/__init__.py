"""Sinks: the user's databases, in which a consumer commits each batch together with its checkpoint."""
