"""On recorded chain data, against stellar-sdk and stellar-etl."""

import base64
import json
from collections import Counter
from dataclasses import dataclass

import httpx
import pytest
import zstandard
from stellar_sdk import xdr

from lumen_etl.chain.networks import Network
from lumen_etl.chain.ranges import Span
from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from lumen_etl.sources.rpc import RpcClient
from lumen_etl.sources.rpc_ledgers import RpcLedgers
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.testing import Chain, DevRpc, LakeReplay, Transaction, event, write, write_lake
from tests.support import oracle
from tests.support.harness import wait_until
from tests.support.installs import PROJECT, installed
from tests.xdr.test_decoding import survive

MAINNET = Network.named("mainnet")
FIRST, LAST = 63092982, 63092995


def unzipped(path):
    return zstandard.ZstdDecompressor().decompressobj().decompress(path.read_bytes())


def core_stream(path):
    stream, metas = unzipped(path), []
    while stream:
        size = int.from_bytes(stream[:4]) - 2**31
        metas, stream = [*metas, stream[4 : 4 + size]], stream[4 + size :]
    return metas


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@dataclass
class Recorded:
    network: Network
    first: int
    metas: list

    @property
    def latest(self):
        return self.first + len(self.metas) - 1

    def meta(self, sequence):
        return self.metas[sequence - self.first]


def recorded_sample(real_data):
    return Recorded(
        MAINNET, FIRST, [unzipped(real_data / f"ledgers/pubnet/{n}.xdr.zst")[12:] for n in range(FIRST, LAST + 1)]
    )


@pytest.fixture(scope="module")
def sample(real_data):
    return recorded_sample(real_data)


@pytest.fixture(scope="module")
def sample_lake(sample, tmp_path_factory):
    return write_lake(sample, tmp_path_factory.mktemp("sample"))


def assert_equals_the_sdk(site, ledgers):
    site.load(write_lake(ledgers, site.folder / "lake"), ledgers.first, ledgers.latest)
    parsed = [oracle.body(ledgers.meta(n)) for n in range(ledgers.first, ledgers.latest + 1)]
    for table, extract in (("events", oracle.events), ("storage_changes", oracle.changes)):
        assert site.rows(table, "change_id") == [row for ledger in parsed for row in extract(ledger)]


def test_the_sample_through_the_commands_of_an_install_from_git(site, sample_lake):
    if not (PROJECT / ".git").exists():
        pytest.skip("the project is not in a git repository")
    site.python = installed(f"git+{PROJECT.as_uri()}", site.folder / "venv")
    site.options["partition_ledgers"] = ""
    site.command("backfill", "--lake", sample_lake, "--from", FIRST, "--to", LAST)
    address = unused_address()
    with (
        site.background("serve", "--bind", address),
        httpx.Client(base_url=f"http://{address}", trust_env=False) as api,
    ):
        wait_until(lambda: answers(f"http://{address}/livez"))

        def walk(path):
            page = {"next_cursor": "", "has_more": True}
            while page["has_more"]:
                page = api.get(path, params={"limit": 1000, "after": page["next_cursor"]}).json()
                yield from page["data"]

        contracts = [row["contract_id"] for row in api.get("/contracts").json()]
        events = [row for contract in contracts for row in walk(f"/contracts/{contract}/events")]
        transfers = [row for contract in contracts for row in walk(f"/contracts/{contract}/transfers")]
        assert len({row["event_id"] for row in events}) == len(events) == 9131
        assert Counter(row["kind"] for row in transfers) == {"transfer": 4905, "mint": 88, "burn": 11}
        assert api.get("/health").json()["network"] == "mainnet"
        assert "lumenqraph_events_total 9131.0" in api.get("/metrics").text


def test_the_sample_equals_the_sdk(site, sample):
    assert_equals_the_sdk(site, sample)


def test_every_other_ledger_equals_the_sdk(new_site, real_data):
    paths = [path for path in real_data.glob("ledgers/*/*.zst") if not FIRST <= int(path.name.split(".")[0]) <= LAST]
    assert len(paths) >= 9
    for path in paths:
        network = MAINNET if path.parent.name == "pubnet" else Network.named("testnet")
        assert_equals_the_sdk(new_site(), Recorded(network, int(path.name.split(".")[0]), [unzipped(path)[12:]]))


def test_a_published_object_with_the_old_suffix(site, real_data, tmp_path):
    name = "FCD285FF--53312000.xdr.zstd"
    (tmp_path / "FCD285FF--53312000-53375999").mkdir()
    (tmp_path / "FCD285FF--53312000-53375999" / name).write_bytes((real_data / "galexie" / name).read_bytes())
    site.load(tmp_path, 53312000, 53312000, network="mainnet")
    expected = oracle.changes(oracle.body(unzipped(real_data / "galexie" / name)[12:]))
    assert expected
    assert site.rows("storage_changes", "change_id") == expected


def test_every_core_stream_equals_the_sdk(new_site, real_data):
    kinds = set()
    for path in real_data.glob("core-streams/*.zst"):
        site = new_site()
        assert_equals_the_sdk(site, Recorded(Network("(V) (;,,;) (V)"), 2, core_stream(path)))
        kinds |= {row["change_type"] for row in site.rows("storage_changes")}
    assert kinds == {"created", "updated", "removed", "restored", "evicted"}


def test_every_transaction_and_event_equals_the_sdk(site, real_data):
    folder = real_data / "transactions"
    metas = [path.read_text().strip() for path in folder.glob("meta/*.b64")]
    metas += [json.loads(path.read_text())["meta"] for path in folder.glob("effects/*.json")]
    metas += [record["resultMetaXdr"] for record in json.loads((folder / "pubnet-classic.json").read_text())["records"]]
    assert len(metas) >= 70
    chain = Chain()
    chain.close(*(Transaction(xdr.TransactionMeta.from_xdr(meta)) for meta in metas))
    for path in real_data.glob("events/*/*.json"):
        recorded = json.loads(path.read_text())
        for one in recorded.get("events", [recorded]):
            topics = [xdr.SCVal.from_xdr(topic) for topic in one["topics"]]
            chain.close(event(recorded["contract_id"], topics, xdr.SCVal.from_xdr(one["value"])))
    etl = real_data / "expected/stellar-etl"
    for row in json_lines((etl / "contract_events.jsonl").read_text()):
        chain.close(xdr.DiagnosticEvent.from_xdr(row["contract_event_xdr"]).event)
    for row in json_lines((etl / "contract_data.jsonl").read_text()):
        chain.close(write(row["contract_id"], xdr.SCVal.from_xdr(row["key"]), xdr.SCVal.from_xdr(row["val"])))
    assert_equals_the_sdk(site, chain)


def test_transfers_equal_those_of_stellar_etl(site, real_data, tmp_path):
    etl, chain = real_data / "expected/stellar-etl", Chain(network=MAINNET)
    transactions = json_lines(unzipped(etl / "ledger_transactions.jsonl.zst"))
    chain.close(
        *(
            Transaction(xdr.TransactionMeta.from_xdr(tx["tx_meta"]), hash=base64.b64decode(tx["tx_result"])[:32])
            for tx in transactions
        )
    )
    site.load(write_lake(chain, tmp_path), 2, 2)
    expected = json_lines((etl / "token_transfers.jsonl").read_text())
    moves = Counter(
        (
            row["transaction_hash"],
            row["contract_id"],
            row["event_topic"],
            row["from"],
            row["to"],
            int(row["amount_raw"]),
            row["asset"].split(":", 1)[-1],
        )
        for row in expected
        if row["event_topic"] != "fee"
    )
    columns = "tx_hash", "contract_id", "kind", "from_addr", "to_addr", "amount", "asset"
    assert moves
    assert Counter(tuple(row[name] for name in columns) for row in site.rows("transfers")) == moves
    assert site.value("select count(*) from events where event_name = 'fee'") == len(expected) - moves.total()


@pytest.mark.parametrize("version", [23, 30])
def test_the_lake_and_both_rpc_methods_agree(new_site, sample_lake, version):
    by_lake, by_ledgers, by_events = new_site(), new_site(), new_site()
    by_lake.load(sample_lake, FIRST, LAST)
    with DevRpc(LakeReplay(sample_lake), version=version) as rpc:
        by_ledgers.load(None, FIRST, LAST, rpc_url=rpc.url, rpc_method="ledgers")
        by_events.load(None, FIRST, LAST, rpc_url=rpc.url, rpc_method="events")
    assert len(by_lake.rows("events")) == 9131
    assert by_ledgers.dump() == by_lake.dump()
    events = by_lake.rows("events")
    assert by_events.rows("events") == (events if version < 30 else list(map(oracle.without_fee_outcome, events)))
    unknown_to_get_events = {"operation_type": None, "to_muxed_id_type": None}
    assert by_events.rows("transfers") == [row | unknown_to_get_events for row in by_lake.rows("transfers")]
    assert {entry.source for entry in by_events.table_status("events").coverage.entries} == {"rpc-events"}
    assert not by_events.table_status("storage_changes").coverage.entries


def test_the_client_reads_published_rpc_replies(real_data, chain, monkeypatch):
    def published(name):
        reply = json.loads((real_data / "rpc" / name).read_text())
        return reply.get("result", reply)

    replies = {
        "getNetwork": published("jsonrpc/getNetwork.json"),
        "getHealth": published("jsonrpc/getHealth.json"),
        "getLedgers": published("getLedgers.GetLedgersResult.json"),
    }
    expected = replies["getLedgers"]["ledgers"]
    with DevRpc(chain) as rpc:
        monkeypatch.setattr(rpc, "answer", lambda method, params: replies[method])
        client = RpcClient([rpc.url])
        assert client.health().latest_ledger == replies["getHealth"]["latestLedger"]
        ledgers = RpcLedgers(client).read(Scope(Span(expected[0]["sequence"], expected[-1]["sequence"])))
        assert [ledger.header.hash.hex() for ledger in ledgers] == [ledger["hash"] for ledger in expected]


def test_damaged_real_ledgers_give_clean_errors(sample):
    survive(sample.metas[:3], 300)
