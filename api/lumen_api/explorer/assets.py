"""Serves the explorer's scripts and styles, and those of the libraries that it uses, so that no page needs a CDN."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from flask import Response, abort, request, send_file, send_from_directory, url_for

from lumen_api.access.guard import needs
from lumen_api.explorer.blueprint import routes

# For each library's file, this gives the installed distribution that ships it and its folder there.
_GRAPHIQL = "dagster-webserver", "dagster_webserver/graphiql"
_LIBRARIES = {
    "plotly.min.js": ("plotly", "plotly/package_data"),
    "graphiql.min.css": _GRAPHIQL,
    "graphiql.min.js": _GRAPHIQL,
    "react.production.min.js": _GRAPHIQL,
    "react-dom.production.min.js": _GRAPHIQL,
}
_YEAR_SECS = 365 * 86_400


class _LibraryFile(NamedTuple):
    path: Path
    version: str


@cache
def _locate(filename: str) -> _LibraryFile:
    """Finds a library's file without importing its Python package, which would be slow."""
    name, folder = _LIBRARIES[filename]
    installed = distribution(name)
    return _LibraryFile(Path(str(installed.locate_file(folder))) / filename, installed.version)


@cache
def _compressed(filename: str) -> bytes:
    return gzip.compress(_locate(filename).path.read_bytes(), compresslevel=5)


def library_url(filename: str) -> str:
    """Returns a URL that changes with the library's version, so that a browser can keep the file for good."""
    return url_for("explorer.library", filename=filename, v=_locate(filename).version)


routes.add_app_template_global(library_url)


@routes.get("/explorer/static/<filename>")
@needs("nothing")
def static(filename: str) -> Response:
    return send_from_directory(Path(__file__).with_name("static"), filename)


@routes.get("/explorer/libraries/<filename>")
@needs("nothing")
def library(filename: str) -> Response:
    if filename not in _LIBRARIES:
        abort(404)
    if request.accept_encodings["gzip"]:
        mimetype = "text/css" if filename.endswith(".css") else "text/javascript"
        response = Response(_compressed(filename), mimetype=mimetype, headers={"Content-Encoding": "gzip"})
    else:
        response = send_file(_locate(filename).path)
    response.headers.update({"Cache-Control": f"public, max-age={_YEAR_SECS}, immutable", "Vary": "Accept-Encoding"})
    return response
