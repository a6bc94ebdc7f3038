"""Answers a request for a table's page without filters ahead of Flask.

Such a page is the commonest request, and so quick that Flask's contexts and its request and response objects would add
a quarter to its cost. The shortcut uses the application's own routes, access rules, parameters, queries and errors. It
leaves every request to Flask that has anything more to it.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
from flask import Flask
from werkzeug.exceptions import HTTPException

from lumen_api.access.guard import Gate
from lumen_api.backend import Backend
from lumen_api.http.errors import error_reply
from lumen_api.http.parameters import Paging, check_path
from lumen_api.http.replies import PageBody, json_headers
from lumen_api.metrics import ROUTE

F = TypeVar("F", bound=Callable[..., Any])
PageReader = Callable[..., PageBody]
"""Takes the worker's `DatabaseAccess`, a `Paging`, and the variables of the route's path by name."""

_PLAIN_PATH = re.compile(r"[\w/-]{1,200}", re.ASCII)
_PLAIN_PARAMETER = re.compile(r"(limit|after)=([\w:%-]{0,200})", re.ASCII)
_NO_PARAMETERS = Paging()


class _Route(NamedTuple):
    rule: str
    variables: Mapping[str, str]
    read: Callable[[Paging], PageBody]


def has_shortcut(read: PageReader) -> Callable[[F], F]:
    """Returns a decorator that marks a view which does nothing but send what `read` returns."""

    def mark(view: F) -> F:
        view.read_page = read  # type: ignore[attr-defined]
        return view

    return mark


def with_shortcut(app: Flask, services: Backend, gate: Gate, own_hooks: Collection[object]) -> WSGIApplication:
    """Returns middleware around `app.wsgi_app` that answers for the marked views.

    `own_hooks` are the request hooks that it may pass by. Any other, as of CORS or a plugin, turns the shortcut off.
    """
    through_flask, urls = app.wsgi_app, app.url_map.bind("")

    @lru_cache(4096)
    def route_of(path: str) -> _Route | None:
        is_for_feed_callers = path.startswith("/v1/")
        if is_for_feed_callers or any(hook not in own_hooks for hook in _hooks_of(app)):
            return None
        try:
            rule, variables = urls.match(path, "GET", return_rule=True)
        except HTTPException:
            return None
        read = getattr(app.view_functions[rule.endpoint], "read_page", None)
        return read and _Route(rule.rule, variables, partial(read, services.db, **variables))

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "")
        if (
            environ["REQUEST_METHOD"] != "GET"
            or "HTTP_TRANSFER_ENCODING" in environ
            or "HTTP_COOKIE" in environ
            or not _PLAIN_PATH.fullmatch(path)
            or (route := route_of(path)) is None
            or (parameters := _plain_parameters(environ.get("QUERY_STRING", ""))) is None
        ):
            return through_flask(environ, start_response)
        environ[ROUTE] = route.rule
        try:
            gate.check_host(environ)
            gate.admit_caller(environ, "read")
            check_path(route.variables)
            body, coverage = route.read(Paging.model_validate(parameters) if parameters else _NO_PARAMETERS)
            content = msgspec.json.encode(body)
        except Exception as error:
            return error_reply(error)(environ, start_response)
        start_response("200 OK", json_headers(content, coverage))
        return [content]

    return serve


def _hooks_of(app: Flask) -> list[object]:
    """Returns the functions that Flask calls for every request."""
    kinds = app.url_value_preprocessors, app.before_request_funcs, app.after_request_funcs, app.teardown_request_funcs
    return [hook for hooks in kinds for hook in hooks.get(None, ())]


def _plain_parameters(query: str) -> dict[str, str] | None:
    """Returns a query string's parameters if they are no more than one `limit` and one `after`, and otherwise None."""
    parameters = {}
    for pair in query.split("&") if query else ():
        if not (match := _PLAIN_PARAMETER.fullmatch(pair)) or match[1] in parameters:
            return None
        parameters[match[1]] = unquote(match[2])
    return parameters
