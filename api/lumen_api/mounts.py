"""Serves other instances under a prefix. Each does its own authentication."""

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
# The cookie holds a key of this instance, and a page or cookie from the other must not act on this origin.
_NOT_SENT = {"host", "cookie", "content-length", "x-forwarded-for"}
_NOT_RETURNED = {"set-cookie", "date", "server", "content-security-policy"}


def install(app: Flask, mounts: Mapping[str, str]) -> None:
    taken = {rule.rule.split("/")[1] for rule in app.url_map.iter_rules()}
    for name, url in mounts.items():
        if name in taken:
            raise ConfigError(f"INSTANCE_MOUNTS: /{name} is one of this server's own paths; choose another name")
        client = httpx.Client(timeout=httpx.Timeout(90, connect=5), trust_env=False, limits=httpx.Limits())
        view = needs("nothing")(partial(_forward, client, url))
        for rule in (f"/{name}/", f"/{name}/<path:path>"):
            app.add_url_rule(rule, f"mount_{name}", view, methods=_METHODS, strict_slashes=False)


def _passed(headers: Iterable[tuple[str, str]], dropped: set[str]) -> list[tuple[str, str]]:
    headers = list(headers)
    named = {
        word.strip().lower() for name, value in headers if name.lower() == "connection" for word in value.split(",")
    }
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP | named | dropped]


def _forward(client: httpx.Client, url: str, path: str = "") -> Response:
    if ".." in path.split("/"):
        raise BadRequestError("a path may not hold ..")
    trusted = request.headers.getlist("x-forwarded-for") if backend().settings.rate_limit_trust_xff else []
    headers = _passed(request.headers, _NOT_SENT)
    if not gate().caller().is_local:  # The header also tells the other instance that this caller is a stranger.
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
            answer = client.send(outgoing, stream=True)
        except httpx.HTTPError:
            raise BadGatewayError("the mounted instance cannot be reached") from None
        stack.callback(answer.close)
        response = Response(answer.iter_raw(), answer.status_code, _passed(answer.headers.multi_items(), _NOT_RETURNED))
        response.headers["Content-Security-Policy"] = "sandbox"
        response.call_on_close(stack.pop_all().close)
    return response
