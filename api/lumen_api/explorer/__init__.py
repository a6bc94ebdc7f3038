"""The explorer: pages rendered on the server, from the same queries as the API."""

from lumen_api.explorer.pages import routes

__all__ = ["routes"]
