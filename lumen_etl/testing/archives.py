"""Writes a simulated chain's checkpoints as a history archive."""

import gzip
import json
from pathlib import Path
from typing import Any

from lumen_etl.net.object_store import ObjectStore
from lumen_etl.sources.archive import checkpoints
from lumen_etl.testing.bucket_list import Levels, framed
from lumen_etl.testing.chain import Chain
from lumen_etl.testing.rpc_methods import header_entry


def write_archive(chain: Chain, folder: Path) -> Path:
    """Writes the chain's checkpoints as a history archive in a folder, and returns the folder.

    The chain must have been made with `archive=True`, and have reached a checkpoint: ledger 63, 127 and so on. Calling
    this again adds the checkpoints that the chain has passed since. Transactions and their results are not written.
    """
    if chain.state is None:
        raise ValueError("only a chain that was made with Chain(archive=True) can be written as an archive")
    if not chain.state.checkpoints:
        raise ValueError(f"the chain ends at ledger {chain.latest}, before its first checkpoint; close more ledgers")
    store = ObjectStore(str(folder), noun="history archive", create=True)
    for ledger, (live, hot) in list(chain.state.checkpoints.items()):
        state = _state_file(chain, ledger, live, hot)
        state_path = folder / checkpoints.state_key(ledger)
        if state_path.exists() and state_path.read_bytes() == state:
            continue
        for bucket in (bucket for level in (*live, *(hot or ())) for bucket in level if bucket.records):
            if not (folder / (key := checkpoints.bucket_key(bucket.hash.hex()))).exists():
                store.put(key, gzip.compress(bucket.content(), 1, mtime=0))
        sequences = range(max(chain.first, ledger - checkpoints.CHECKPOINT_INTERVAL + 1), ledger + 1)
        headers = framed(header_entry(chain.meta(sequence)) for sequence in sequences)
        store.put(checkpoints.headers_key(ledger), gzip.compress(headers, 1, mtime=0))
        store.put(checkpoints.state_key(ledger), state)
    store.put(checkpoints.NEWEST_STATE_KEY, state)
    return folder


def _state_file(chain: Chain, ledger: int, live: Levels, hot: Levels | None) -> bytes:
    state = {
        "version": 2 if hot else 1,
        "server": "lumen-etl simulated network",
        "currentLedger": ledger,
        "networkPassphrase": chain.network.passphrase,
        "currentBuckets": _describe(live),
    }
    return json.dumps(state | ({"hotArchiveBuckets": _describe(hot)} if hot else {}), indent=2).encode()


def _describe(levels: Levels) -> list[dict[str, Any]]:
    return [{"curr": curr.hash.hex(), "next": {"state": 0}, "snap": snap.hash.hex()} for curr, snap in levels]
