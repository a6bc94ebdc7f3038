"""Defines the explorer's blueprint, with what all of its pages share: security headers, errors and template helpers."""

from typing import Any
from urllib.parse import quote, urlencode

from apiflask import APIBlueprint
from flask import Response, render_template, request

from lumen_api.backend import backend
from lumen_api.explorer import charts, formatting
from lumen_api.http.errors import to_api_error
from lumen_etl.chain.networks import SIMULATED_PASSPHRASE

routes = APIBlueprint("explorer", __name__, enable_openapi=False, template_folder="templates")

# Plotly adds style elements of its own. Scripts, images and fonts can still come only from this server.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)

for _name, _filter in formatting.FILTERS.items():
    routes.add_app_template_filter(_filter, _name)
routes.add_app_template_filter(charts.for_browser)
routes.add_app_template_test(formatting.is_strkey, "strkey")
routes.add_app_template_test(lambda value: isinstance(value, list), "list")


def render_page(template: str, **values: Any) -> str:
    network = backend().db.identify().network
    simulated = bool(network and network.passphrase == SIMULATED_PASSPHRASE)
    return render_template(f"{template}.html", network=network, simulated=simulated, **values)


def link(changes: dict[str, Any] | None = None) -> str:
    """Returns the URL of the current list's first page, with these query parameters set. None removes one."""
    changes = {"after": None, **(changes or {})}
    kept = [(name, text) for name, text in request.args.items(multi=True) if name not in changes]
    query = urlencode([(name, value) for name, value in (*kept, *changes.items()) if value], doseq=True)
    return quote(request.script_root + request.path) + (f"?{query}" if query else "")


routes.add_app_template_global(link)


@routes.after_request
def protect(response: Response) -> Response:
    """Forbids inline and foreign scripts, and frames."""
    response.headers["Content-Security-Policy"] = _POLICY
    return response


@routes.errorhandler(Exception)
def render_error(cause: Exception) -> tuple[str, int, dict[str, str]]:
    error = to_api_error(cause)
    # After a server's error the database may be out of reach, so that page leaves out the network's name.
    page = render_template("error.html", error=error) if error.status >= 500 else render_page("error", error=error)
    return page, error.status, dict(error.headers)
