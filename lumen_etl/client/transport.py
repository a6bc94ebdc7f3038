"""Requests, their errors, and the retries of those that read the feed."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
import msgspec
import stamina

from lumen_etl import __version__
from lumen_etl.client.errors import ApiError, ClientError, TransportError, UsageError

T = TypeVar("T")
Observer = Callable[[ClientError], object]

RETRIES, MAX_RETRY_AFTER_SECS = 3, 300


class Transport:
    def __init__(self, url: str, token: str | None, timeout: float, retry_delay: float) -> None:
        token = (os.environ.get("LUMEN_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise UsageError("the token has characters that no API key has")
        if not url.strip().lower().startswith(("http://", "https://")):
            raise UsageError("the server's URL must start with http:// or https://")
        headers = {"User-Agent": f"lumen-etl/{__version__}"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self.http = httpx.Client(base_url=url.strip(), headers=headers, timeout=timeout)
        self.timeout, self.retry_delay = timeout, retry_delay

    @contextmanager
    def open(
        self, method: str, path: str, params: Mapping[str, Any] = {}, body: object = None, wait: float = 0
    ) -> Iterator[httpx.Response]:
        """A successful answer, not read yet. `wait` is how long the server is meant to stay silent."""
        request = self.http.build_request(
            method,
            path,
            params=_query(params),
            content=None if body is None else msgspec.json.encode(body),
            headers={} if body is None else {"Content-Type": "application/json"},
            timeout=httpx.Timeout(self.timeout, read=self.timeout + wait),
        )
        with network_errors():
            response = self.http.send(request, stream=True)
        try:
            if not response.is_success:
                with network_errors():
                    raise _refusal(response)
            yield response
        finally:
            response.close()

    def send(
        self, method: str, path: str, params: Mapping[str, Any] = {}, body: object = None, wait: float = 0
    ) -> tuple[bytes, httpx.Headers]:
        with self.open(method, path, params, body, wait) as response, network_errors():
            return response.read(), response.headers

    def retried(self, fetch: Callable[[], T], on_error: Observer | None, attempts: int | None = RETRIES + 1) -> T:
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


@contextmanager
def network_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise TransportError(f"the request failed: {type(error).__name__}: {error}") from error


def decoded(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.MsgspecError as error:
        raise ClientError(f"the answer is not from a Lumen ETL server of this kind: {error}") from error


class Repeated(list[Any]):
    """Values that are each sent under the parameter's name. Any other list is sent as JSON."""


def _query(params: Mapping[str, Any]) -> dict[str, Any]:
    repeated = {name: list(map(_spelled, values)) for name, values in params.items() if isinstance(values, Repeated)}
    return spelled(params) | repeated


def spelled(params: Mapping[str, Any]) -> dict[str, str]:
    return {name: _spelled(value) for name, value in params.items() if value is not None}


def _spelled(value: Any) -> str:
    plain = msgspec.to_builtins(value)
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _refusal(response: httpx.Response) -> ApiError:
    try:
        body = msgspec.json.decode(response.read(), type=dict[str, Any])
    except msgspec.MsgspecError:
        body = {"error": response.reason_phrase}
    after = response.headers.get("retry-after", "")
    return ApiError(response.status_code, body, float(after) if after.isascii() and after.isdecimal() else None)
