"""Times the commands that read stored rows back, after a backfill of a lake on a server with stock settings.

python -m benchmarks.rebuild LAKE
"""

import argparse
import time
from pathlib import Path

from benchmarks.common import show, stock_home
from lumen_etl.sources.lake import Lake

_RARE_PLUGIN = """
from lumen_etl.plugin import Amount, hookimpl, table, value

@table(events="supply", columns=[Amount("amount")])
def rare(events):
    return events.select("event_id", amount=value().item(0).i128())

@hookimpl
def register_tables():
    return [rare]
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake", type=Path)
    lake = parser.parse_args().lake.resolve()
    span = Lake(str(lake)).extent()
    assert span
    with stock_home() as home:
        show("backfill", f"{home.time('backfill', '--lake', lake, '--from', span.first, '--to', span.last)[0]:.1f} s")
        show("rebuild of transfers", f"{home.time('rebuild', 'transfers', '--force')[0]:.1f} s")
        # A stretched lake's amounts do not add up to its balances, so `verify` rightly fails on one.
        started = time.perf_counter()
        status = home.start("verify").wait()
        show("verify", f"{time.perf_counter() - started:.1f} s, with exit status {status}")
        (home.folder / "rare.py").write_text(_RARE_PLUGIN)
        seconds, _ = home.time("rebuild", "rare", plugins_dir=home.folder)
        show("first build of a plugin for a rare event", f"{seconds:.1f} s")


if __name__ == "__main__":
    main()
