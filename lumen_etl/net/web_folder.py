"""Objects on a plain web server. obstore could fetch them, but it does not reveal a refusal's Retry-After."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

import httpx

from lumen_etl import __version__
from lumen_etl.net.retry_after import retry_after_secs

_HEADERS = {"user-agent": f"lumen-etl/{__version__}", "accept-encoding": "identity"}


class TransientError(OSError):
    """A failure that another try may get past."""


class WebFolder:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._tls = httpx.create_ssl_context()
        self._idle: list[httpx.Client] = []
        self._resting_until = 0.0

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        """Each download has a client to itself, since one pool shared by many threads takes twice the CPU."""
        try:
            client = self._idle.pop()
        except IndexError:
            client = httpx.Client(headers=_HEADERS, timeout=30, follow_redirects=True, verify=self._tls)
            weakref.finalize(self, client.close)
        try:
            yield client
        finally:
            self._idle.append(client)

    def get(self, key: str, max_bytes: int) -> memoryview:
        """One attempt. A pause that the server asked of any thread holds back all of them."""
        while (rest := self._resting_until - time.monotonic()) > 0:
            time.sleep(rest)
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(key)}").geturl()
        try:
            with self._client() as client, client.stream("GET", url) as response:
                self._check(response)
                body = bytearray()
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > max_bytes:
                        raise ValueError(f"it is larger than the limit of {max_bytes >> 20} MiB")
                return memoryview(body)
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        except httpx.HTTPError as error:
            raise TransientError(f"{type(error).__name__}: {error}") from None

    def _check(self, response: httpx.Response) -> None:
        status = response.status_code
        if status == 404:
            raise FileNotFoundError
        if status in (408, 429) or status >= 500:
            pause = retry_after_secs(response.headers) or 0
            self._resting_until = max(self._resting_until, time.monotonic() + pause)
            raise TransientError(f"HTTP {status}")
        if status != 200:
            raise OSError(f"HTTP {status}")
