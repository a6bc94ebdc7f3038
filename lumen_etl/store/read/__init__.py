"""Reads rows a page at a time, from only the segments that can hold a match."""
