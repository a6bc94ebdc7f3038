"""The speed and memory of reading a stretched history archive into frames, with no database. Linux only.

python -m benchmarks.read_archive FOLDER [--contract C…]

FOLDER comes from `benchmarks.stretch_archive`. Without a contract, the rows that are read are compared with its counts.
"""

import argparse
import json
import resource
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import show
from lumen_etl.sources.archive import HistoryArchive
from lumen_etl.testing import Chain, contract, write, write_archive


def _load_kernels() -> None:
    """Reads a tiny archive, so that compiling the kernels is not measured."""
    chain = Chain(63, archive=True)
    chain.close(*(write(contract("any"), number, number) for number in range(10)))
    with TemporaryDirectory() as folder:
        archive = HistoryArchive(str(write_archive(chain, Path(folder))))
        list(archive.entries(archive.checkpoint()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--contract", action="append", default=[])
    arguments = parser.parse_args()
    counts = json.loads((arguments.folder / "counts.json").read_text())
    total = sum(counts.values()) - counts["archived"]
    _load_kernels()

    started, cpu_started = time.perf_counter(), time.process_time()
    archive, rows = HistoryArchive(str(arguments.folder)), Counter[str]()
    for batch in archive.entries(archive.checkpoint(), arguments.contract):
        if not rows:
            show("until the first batch", f"{time.perf_counter() - started:.1f} s")
        rows.update(storage=len(batch.changes), balances=len(batch.account_changes), wasm=len(batch.wasms))
        rows.update(lifetimes=len(batch.lifetime_changes))
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started

    show("rows", ", ".join(f"{count:,} {name}" for name, count in rows.items()))
    show(f"{total:,} entries", f"{seconds:.1f} s, {total / seconds:,.0f} a second")
    show("CPU for an entry", f"{1e6 * cpu_seconds / total:.2f} µs")
    show("peak memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")
    if not arguments.contract:
        assert rows == {
            "storage": counts["storage"] + counts["instance"] + counts["archived"],
            "balances": counts["account"] + counts["trustline"],
            "lifetimes": counts["lifetime"] + counts["archived"],
            "wasm": counts["wasm"],
        }


if __name__ == "__main__":
    main()
