"""Decides who may make a request, how often, and how many at once."""
