"""Checks stored rows and the data that is derived from them, and repairs what is damaged."""
