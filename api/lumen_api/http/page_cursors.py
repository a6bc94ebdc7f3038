"""Gives the cursors of pages."""

from lumen_etl.plugin.api.page_cursors import FirstPage as FirstPage
from lumen_etl.plugin.api.page_cursors import KeyCursor as KeyCursor
from lumen_etl.plugin.api.page_cursors import format_cursor as format_cursor
