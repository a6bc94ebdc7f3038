"""The ordered feed, which pages, streams and webhooks all read."""
