"""Gives the HTTP clients of a process one TLS context, since each new one reads every trusted certificate again."""

import ssl
from functools import cache

import httpx


@cache
def tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
