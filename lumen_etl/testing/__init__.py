"""A simulated Stellar network for tests and the demo. See docs/testing.md."""

from lumen_etl.testing.accounts import balance
from lumen_etl.testing.actions import (
    INSTANCE_KEY,
    account,
    burn,
    contract,
    event,
    evict,
    evict_wasm,
    instance,
    lifetime,
    mint,
    pool,
    remove,
    scval,
    transfer,
    upgrade,
    upload,
    wasm_lifetime,
    write,
)
from lumen_etl.testing.archives import write_archive
from lumen_etl.testing.calls import call
from lumen_etl.testing.chain import Chain
from lumen_etl.testing.classic import payment, trade
from lumen_etl.testing.kit import rows_of
from lumen_etl.testing.lakes import LakeReplay, write_lake
from lumen_etl.testing.rpc_server import DevRpc
from lumen_etl.testing.rpc_state import ContractError, Returns
from lumen_etl.testing.specs import wasm, wasm_hash
from lumen_etl.testing.transactions import Transaction, transaction

__all__ = [
    "INSTANCE_KEY",
    "Chain",
    "ContractError",
    "DevRpc",
    "LakeReplay",
    "Returns",
    "Transaction",
    "account",
    "balance",
    "burn",
    "call",
    "contract",
    "event",
    "evict",
    "evict_wasm",
    "instance",
    "lifetime",
    "mint",
    "payment",
    "pool",
    "remove",
    "rows_of",
    "scval",
    "trade",
    "transaction",
    "transfer",
    "upgrade",
    "upload",
    "wasm",
    "wasm_hash",
    "wasm_lifetime",
    "write",
    "write_archive",
    "write_lake",
]
