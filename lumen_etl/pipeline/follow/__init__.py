"""Follows a live network, and does the upkeep that goes with it."""
