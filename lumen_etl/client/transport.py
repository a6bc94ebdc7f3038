"""Sends the client's HTTP requests, turns failures into its errors, and retries the requests that read the feed."""

import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar

import httpx
import msgspec
import stamina
import zstandard

from lumen_etl import __version__
from lumen_etl.client.errors import ApiError, ClientError, TransportError, UsageError

T = TypeVar("T")
Observer = Callable[[ClientError], object]

RETRIES, MAX_RETRY_AFTER_SECS = 3, 300
_MAX_BYTES_AT_ONCE = 64_000_000


@lru_cache(maxsize=4)
def _tls_context(*_certificate_variables: str | None) -> ssl.SSLContext:
    """Returns httpx's default context, which reads those variables. Loading its certificates takes 0.1 s."""
    return httpx.create_ssl_context()


class Transport:
    def __init__(self, url: str, token: str | None, timeout: float, retry_delay: float) -> None:
        token = (os.environ.get("LUMEN_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError("the token has characters that no API key has")
        if not url.strip().lower().startswith(("http://", "https://")):
            raise UsageError("the server's URL must start with http:// or https://")
        headers = {"User-Agent": f"lumen-etl/{__version__}"} | ({"Authorization": f"Bearer {token}"} if token else {})
        tls = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        self.http = httpx.Client(base_url=url.strip(), headers=headers, timeout=timeout, verify=tls)
        self.timeout, self.retry_delay = timeout, retry_delay

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] = {},
        body: object = None,
        wait: float = 0,
        accept: str = "*/*",
    ) -> Iterator[httpx.Response]:
        """Sends a request and yields the successful response, not yet read. A failure raises a ClientError.

        `wait` is how many seconds the server is meant to stay silent, which is added to the timeout.
        """
        request = self.http.build_request(
            method,
            path,
            params=_query(params),
            content=None if body is None else msgspec.json.encode(body),
            headers={"Accept": accept} | ({} if body is None else {"Content-Type": "application/json"}),
            timeout=httpx.Timeout(self.timeout, read=self.timeout + wait),
        )
        with network_errors():
            response = self.http.send(request, stream=True)
        try:
            if not response.is_success:
                with network_errors():
                    raise _api_error(response)
            yield response
        finally:
            response.close()

    def send(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] = {},
        body: object = None,
        wait: float = 0,
        accept: str = "*/*",
    ) -> tuple[bytes, httpx.Headers]:
        with self.open(method, path, params, body, wait, accept) as response, network_errors():
            return _content_of(response), response.headers

    def retried(self, fetch: Callable[[], T], on_error: Observer | None, attempts: int | None = RETRIES + 1) -> T:
        """Calls `fetch` until it succeeds, with backoff after each retryable error. `on_error` sees every error."""

        def backoff(error: BaseException) -> bool | float:
            if not isinstance(error, ClientError):
                return False
            if on_error:
                on_error(error)
            return error.retryable and (min(error.retry_after, MAX_RETRY_AFTER_SECS) if error.retry_after else True)

        delay = self.retry_delay
        retry = stamina.retry(
            on=backoff, attempts=attempts, timeout=None, wait_initial=delay, wait_max=30 * delay, wait_jitter=delay / 4
        )
        return retry(fetch)()


def _content_of(response: httpx.Response) -> bytes:
    """Reads a response's body. httpx would copy a long page three times as it decompressed it."""
    if response.headers.get("content-encoding") != "zstd":
        return response.read()
    packed = b"".join(response.iter_raw())
    with suppress(zstandard.ZstdError):
        if 0 <= zstandard.frame_content_size(packed) <= _MAX_BYTES_AT_ONCE:
            return zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=False)
    # A proxy can send several frames, or one that does not state its size.
    return httpx.Response(response.status_code, headers=response.headers, content=packed).content


@contextmanager
def network_errors() -> Iterator[None]:
    """Turns httpx's errors into TransportError."""
    try:
        yield
    except httpx.HTTPError as error:
        raise TransportError(f"the request failed: {type(error).__name__}: {error}") from error


def decoded(content: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Parses a reply's JSON as this type, and raises ClientError if it has another shape."""
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.MsgspecError as error:
        raise ClientError(f"the answer is not from a Lumen ETL server of this kind: {error}") from error


class Repeated(list[Any]):
    """Values that are each sent under the parameter's name. Any other list is sent as JSON."""


def _query(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the query string's parameters, with a list of values for each one that is Repeated."""
    repeated = {
        name: list(map(_query_value, values)) for name, values in params.items() if isinstance(values, Repeated)
    }
    return query_values(params) | repeated


def query_values(params: Mapping[str, Any]) -> dict[str, str]:
    """Returns the parameters that are not None as the text that is sent: a string as it is, anything else as JSON."""
    return {name: _query_value(value) for name, value in params.items() if value is not None}


def _query_value(value: Any) -> str:
    plain = msgspec.to_builtins(value)
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _api_error(response: httpx.Response) -> ApiError:
    """Returns the error for an unsuccessful response, whose body may come from a proxy and not be JSON."""
    try:
        body = msgspec.json.decode(response.read(), type=dict[str, Any])
    except msgspec.MsgspecError:
        body = {"error": response.reason_phrase}
    after = response.headers.get("retry-after", "")
    return ApiError(response.status_code, body, float(after) if after.isascii() and after.isdecimal() else None)
