"""Reads the feed: the rows of one or more tables in chain order. Pages, streams and webhooks all read it here."""
