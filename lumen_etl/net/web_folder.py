"""Downloads objects from a plain web server. obstore could fetch them, but it hides a refusal's Retry-After."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

import httpx

from lumen_etl import __version__
from lumen_etl.net.retry_after import retry_after_secs
from lumen_etl.net.tls import tls_context

_HEADERS = {"user-agent": f"lumen-etl/{__version__}", "accept-encoding": "identity"}
_METHOD_REFUSED = (httpx.codes.METHOD_NOT_ALLOWED, httpx.codes.NOT_IMPLEMENTED)


class TransientError(OSError):
    """A download failed in a way that may not happen again, so it is worth retrying."""


class WebFolder:
    """The files under one HTTP URL. Several threads can download at once."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._idle_clients: list[httpx.Client] = []
        self._paused_until = 0.0

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        """Lends a download an HTTP client of its own. One client shared by many threads takes twice the CPU."""
        try:
            client = self._idle_clients.pop()
        except IndexError:
            client = httpx.Client(headers=_HEADERS, timeout=30, follow_redirects=True, verify=tls_context())
            weakref.finalize(self, client.close)
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    @contextmanager
    def _request(self, method: str, key: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
        """Lends the response to a request for an object, with its body unread.

        If the server has asked any thread for a pause, this first waits for the pause to end.
        """
        while (remaining := self._paused_until - time.monotonic()) > 0:
            time.sleep(remaining)
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(key)}").geturl()
        try:
            with self._client() as client, client.stream(method, url, headers=headers) as response:
                yield response
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        except httpx.HTTPError as error:
            raise TransientError(f"{type(error).__name__}: {error}") from None

    def get(self, key: str, max_bytes: int) -> memoryview:
        """Downloads an object, without retrying. Raises FileNotFoundError if the server has no such object."""
        with self._request("GET", key) as response:
            self._raise_for_status(response)
            body = bytearray()
            for piece in response.iter_bytes():
                body += piece
                if len(body) > max_bytes:
                    raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB")
            return memoryview(body)

    def get_range(self, key: str, *, start: int, length: int) -> bytes:
        """Downloads part of an object, without retrying. It is short if the object ends before the range does."""
        with self._request("GET", key, {"range": f"bytes={start}-{start + length - 1}"}) as response:
            body = bytearray()
            for piece in self._pieces(response, start):
                body += piece
                # A partial response is read to its end, so that its connection can be used again.
                if len(body) > length:
                    break
            return bytes(body[:length])

    def size(self, key: str) -> int:
        """Returns an object's size, or 0 if the server does not tell. Raises FileNotFoundError as `get` does."""
        with self._request("HEAD", key) as response:
            if response.status_code in _METHOD_REFUSED:
                return 0
            self._raise_for_status(response)
            return int(response.headers.get("content-length", 0))

    def stream(self, key: str, start: int) -> Iterator[bytes]:
        """Yields an object's stored bytes from `start` on, without retrying."""
        with self._request("GET", key, {"range": f"bytes={start}-"} if start else None) as response:
            yield from self._pieces(response, start)

    def _pieces(self, response: httpx.Response, start: int) -> Iterator[bytes]:
        """Yields the bytes from `start` on, out of the response to a request for a range that begins there."""
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        unwanted = 0
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            self._raise_for_status(response)
            unwanted = start  # This server ignores ranges.
        for piece in response.iter_raw():
            if len(piece) > unwanted:
                yield piece[unwanted:]
            unwanted = max(unwanted - len(piece), 0)

    def _raise_for_status(self, response: httpx.Response) -> None:
        status = response.status_code
        if status == 404:
            raise FileNotFoundError("HTTP 404")
        if status in (408, 429) or status >= 500:
            pause = retry_after_secs(response.headers) or 0
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            raise TransientError(f"HTTP {status}")
        if status != 200:
            raise OSError(f"HTTP {status}")
