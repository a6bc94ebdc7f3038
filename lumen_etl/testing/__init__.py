"""A simulated Stellar network for tests and the demo. See docs/testing.md."""

from lumen_etl.testing.actions import (
    Transaction,
    account,
    burn,
    contract,
    event,
    evict,
    instance,
    mint,
    remove,
    scval,
    transaction,
    transfer,
    upgrade,
    upload,
    write,
)
from lumen_etl.testing.chain import Chain
from lumen_etl.testing.kit import rows_of
from lumen_etl.testing.lakes import LakeReplay, write_lake
from lumen_etl.testing.rpc_server import DevRpc
from lumen_etl.testing.rpc_state import ContractError, Returns
from lumen_etl.testing.specs import wasm, wasm_hash

__all__ = [
    "Chain",
    "ContractError",
    "DevRpc",
    "LakeReplay",
    "Returns",
    "Transaction",
    "account",
    "burn",
    "contract",
    "event",
    "evict",
    "instance",
    "mint",
    "remove",
    "rows_of",
    "scval",
    "transaction",
    "transfer",
    "upgrade",
    "upload",
    "wasm",
    "wasm_hash",
    "write",
    "write_lake",
]
