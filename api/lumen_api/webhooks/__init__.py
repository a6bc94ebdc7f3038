"""Stores webhook subscriptions, turns the feed into their deliveries, and sends those."""
