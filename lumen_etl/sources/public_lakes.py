"""Finds a network's public lake."""

import logging
import re

from lumen_etl.chain.networks import PUBLIC_LAKES, Network
from lumen_etl.errors import MissingLedgerError, SourceError
from lumen_etl.net.object_store import ObjectStore
from lumen_etl.sources.lake import Lake
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.sources.rpc_ledgers import RpcLedgers

_log = logging.getLogger(__name__)

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FOLDERS_TRIED = 3
_RETENTION_MARGIN = 100  # The server's oldest ledger is about to leave it.


def public_lake(network: Network, rpc: RpcClient | None) -> Lake | None:
    """Returns the network's public lake, or None if it has none for the chain that the RPC server is on.

    A network that can be reset has a folder for each of its chains, named by date. Only a ledger's hash tells which is
    live.
    """
    if (url := PUBLIC_LAKES.get(network.name)) is None:
        return None
    if not network.can_be_reset:
        return Lake(url, network)
    try:
        dates = sorted(filter(_DATE.fullmatch, ObjectStore(url).list()), reverse=True)
        lakes = (Lake(f"{url}/{date}", network) for date in dates[:_FOLDERS_TRIED])
        return next((lake for lake in lakes if rpc and is_on_same_chain(lake, rpc)), None)
    except SourceError as error:
        _log.warning("Going without the public lake of %s: %s", network, error)
        return None


def is_on_same_chain(lake: Lake, rpc: RpcClient) -> bool:
    """Tells whether the lake and the server agree on a ledger's hash. It is an early ledger, since a lake can lag."""
    health = rpc.health()
    ledger = min(health.oldest_ledger + _RETENTION_MARGIN, (health.oldest_ledger + health.latest_ledger) // 2)
    try:
        return lake.header(ledger).hash == RpcLedgers(rpc).header(ledger).hash
    except MissingLedgerError:
        return False
