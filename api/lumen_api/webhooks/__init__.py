"""Subscriptions to the feed, and the dispatcher that delivers to them."""
