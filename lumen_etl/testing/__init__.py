"""A simulated Stellar network for tests and the demo. See docs/testing.md."""

from lumen_etl.testing.actions import (
    Transaction,
    account,
    burn,
    contract,
    event,
    mint,
    remove,
    scval,
    transaction,
    transfer,
    upgrade,
    write,
)
from lumen_etl.testing.chain import Chain
from lumen_etl.testing.lakes import LakeReplay, write_lake
from lumen_etl.testing.rpc_server import DevRpc

__all__ = [
    "Chain",
    "DevRpc",
    "LakeReplay",
    "Transaction",
    "account",
    "burn",
    "contract",
    "event",
    "mint",
    "remove",
    "scval",
    "transaction",
    "transfer",
    "upgrade",
    "write",
    "write_lake",
]
