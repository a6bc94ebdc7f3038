"""Reads ledgers from their sources: a data lake, or a Stellar RPC server. `archive` reads a history archive."""

import logging

import stamina

# Both would log request URLs, which can hold a provider's key.
stamina.instrumentation.set_on_retry_hooks([])
logging.getLogger("httpx").setLevel(logging.WARNING)
