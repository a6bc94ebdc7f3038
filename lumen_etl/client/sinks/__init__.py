"""Databases that commit a batch and its checkpoint together."""
