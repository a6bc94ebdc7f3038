"""Serves the explorer, whose pages are rendered on the server from the same queries as the API's replies."""

from lumen_api.explorer.pages import install

__all__ = ["install"]
