"""Proxies other Lumen ETL instances under path prefixes (INSTANCE_MOUNTS).

Each instance does its own authentication.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from urllib.parse import quote

import httpx
from flask import Flask, Response, request

from lumen_api.access.guard import gate, needs
from lumen_api.backend import backend
from lumen_api.http.errors import BadGatewayError, BadRequestError
from lumen_etl.errors import ConfigError

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer"}
_HOP_BY_HOP |= {"transfer-encoding", "upgrade"}
# Our cookie holds this instance's API key, and the other instance's pages and cookies must not act on our origin.
_NOT_SENT = {"host", "cookie", "content-length", "x-forwarded-for"}
_NOT_RETURNED = {"set-cookie", "date", "server", "content-security-policy", "x-request-id"}


def install(app: Flask, mounts: Mapping[str, str]) -> None:
    """Adds a route that forwards `/NAME/...` for each name and URL in `mounts`."""
    taken = {rule.rule.split("/")[1] for rule in app.url_map.iter_rules()}
    for name, url in mounts.items():
        if name in taken:
            raise ConfigError(f"INSTANCE_MOUNTS: /{name} is one of this server's own paths; choose another name")
        client = httpx.Client(timeout=httpx.Timeout(90, connect=5), trust_env=False, limits=httpx.Limits())
        view = needs("nothing")(partial(_forward, client, url))
        for rule in (f"/{name}/", f"/{name}/<path:path>"):
            app.add_url_rule(rule, f"mount_{name}", view, methods=_METHODS, strict_slashes=False)


def _headers_to_forward(headers: Iterable[tuple[str, str]], dropped: set[str]) -> list[tuple[str, str]]:
    """Returns the headers without those in `dropped` and those that apply to one connection only."""
    headers = list(headers)
    named = {
        word.strip().lower() for name, value in headers if name.lower() == "connection" for word in value.split(",")
    }
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP | named | dropped]


def _forward(client: httpx.Client, url: str, path: str = "") -> Response:
    """Sends the current request on to the instance at `url`, and streams its reply back."""
    if ".." in path.split("/"):
        raise BadRequestError("a path may not hold ..")
    trusted = request.headers.getlist("x-forwarded-for") if backend().settings.rate_limit_trust_xff else []
    headers = _headers_to_forward(request.headers, _NOT_SENT)
    if not gate().caller().is_local:  # The header also tells the other instance that this caller is remote.
        headers.append(("x-forwarded-for", ", ".join(trusted) or str(request.remote_addr)))
    query = "?" + quote(request.query_string, safe="%&=+/:,;@") if request.query_string else ""
    outgoing = httpx.Request(
        request.method,
        f"{url}/{quote(path)}{query}",
        headers=[(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers],
        content=request.get_data(),
        extensions={"timeout": client.timeout.as_dict()},
    )
    with ExitStack() as stack:
        if path.startswith("v1/") or path.endswith("/stream"):
            gate().become_stream()
        else:
            stack.enter_context(backend().outbound.slot())
        try:
            upstream = client.send(outgoing, stream=True)
        except httpx.HTTPError:
            raise BadGatewayError("the mounted instance cannot be reached") from None
        stack.callback(upstream.close)
        response = Response(
            upstream.iter_raw(),
            upstream.status_code,
            _headers_to_forward(upstream.headers.multi_items(), _NOT_RETURNED),
        )
        response.headers["Content-Security-Policy"] = "sandbox"
        response.call_on_close(stack.pop_all().close)
    return response
