"""The README's use, end to end: `up` with its default settings, beside a backfill of an older range."""

import itertools
import json
import signal
import time

import httpx
import polars as pl
import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.testing import DevRpc, write_lake
from lumen_etl.testing.economy import XLM, simulated_transactions
from tests.api.test_feed import frames
from tests.support import oracle
from tests.support.feeds import client_of, in_thread
from tests.support.harness import simulated_chain, wait_until


@pytest.mark.parametrize(("contract", "method"), [(None, "getLedgers"), (XLM, "getEvents")], ids=["all", "one"])
def test_a_webhook_a_stream_and_a_dump_each_get_every_row(blank_site, receiver, contract, method):
    """The settings that are given only say where things are. The receiver is on loopback, which must be allowed."""
    site, chain, only = blank_site, simulated_chain(98), ["--contract", contract] if contract else []
    del site.options["partition_ledgers"]
    site.options |= {"api_bind_addr": unused_address(), "dagster_bind_addr": unused_address()}
    site.options["webhook_allow_private_targets"] = "loopback"
    lake, tip = write_lake(chain, site.folder / "lake"), chain.latest

    def close_ledgers(stop):
        while not stop.wait(0.5):
            chain.close(*simulated_transactions(chain.latest + 1))

    with (
        DevRpc(chain, retention=30) as rpc,
        site.background("up", "--rpc", rpc.url, "--lake", lake, *only) as up,
        httpx.Client(base_url=f"http://{site.options['api_bind_addr']}", trust_env=False, timeout=60) as api,
    ):
        wait_until(lambda: "curl" in up.log() and api.get("/health").json().get("last_processed_ledger"), 200, 0.2)
        assert f"from ledger {tip}, with {method}" in up.log()
        client_of(api, site.new_key()).create_webhook(f"{receiver.url}/a", since="10", contract_id=contract)
        with in_thread(close_ledgers):
            assert "lumen-etl skip --from 41" in site.command(
                "backfill", "--lake", lake, "--from", 10, "--to", 40, *only
            )
            time.sleep(1)
        selection = {"contracts": {contract}} if contract else {}
        rows = oracle.of_chain(chain, first=10, last=40, **selection) + oracle.of_chain(chain, first=tip, **selection)
        expected = [(row["event_id"], row["decoded_value"]) for row in rows]

        with api.stream("GET", "/v1/tables/events/stream", params={"from_start": True}) as stream:
            heard = (json.loads(frame["data"]) for frame in frames(stream) if frame["event"] == "row")
            assert [(r["event_id"], r["decoded_value"]) for r in itertools.islice(heard, len(rows))] == expected

        def delivered():
            return {body["event_id"]: body["decoded_value"] for body in receiver.bodies("a") if "event_id" in body}

        wait_until(lambda: len(delivered()) >= len(rows))
        assert delivered() == dict(expected)
        site.command("dump", "events", "--out", "dumps")
        dumped = pl.read_parquet(site.folder / "dumps/events").select("event_id", "decoded_value").rows()
        assert [(event_id, json.loads(value)) for event_id, value in dumped] == expected
        assert site.value("select max(protocol) from lumen.ledgers") == 30
        up.send_signal(signal.SIGTERM)
        assert up.wait(60) == 0
