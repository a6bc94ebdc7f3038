import json
import shutil
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import zstandard
from werkzeug.wrappers import Response

from lumen_etl.chain.networks import PUBLIC_LAKES, SIMULATED_PASSPHRASE
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.errors import ChainError, ConfigError, MissingLedgerError, SourceError
from lumen_etl.net import object_store
from lumen_etl.sources.choice import Sources
from lumen_etl.sources.dates import parse_bound, resolve_span
from lumen_etl.sources.lake import Lake
from lumen_etl.sources.lake_layout import LakeLayout
from lumen_etl.store.coverage.scope import Scope
from lumen_etl.testing import Chain, LakeReplay, contract, event, write_lake
from tests.support import oracle
from tests.support.feeds import lean
from tests.support.harness import http_server, simulated_chain


def sequences(lake, first, last):
    return [ledger.header.sequence for ledger in lake.read(Scope(Span(first, last)))]


@pytest.fixture
def own_lake(lake, tmp_path):
    return shutil.copytree(lake, tmp_path / "a lake")


@pytest.mark.parametrize(
    ("ledger", "layout", "key"),
    [
        (50457424, (1, 64000), "FCFE77FF--50432000-50495999/FCFE14AF--50457424.xdr.zst"),
        (19, (2, 8), "FFFFFFEF--16-31/FFFFFFED--18-19.xdr.zst"),
        (2, (64, 10), "FFFFFFFF--0-639/FFFFFFFF--0-63.xdr.zst"),
        (2, (1, 1), "FFFFFFFD--2.xdr.zst"),
    ],
)
def test_keys_follow_sep_54(ledger, layout, key):
    assert LakeLayout(*layout).key(ledger) == key


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("batch", "folder", "suffix"), [(1, 1, ".xdr.zst"), (7, 3, ".xdr.zstd"), (64, 1, ".xdr.zst"), (1, 10, ".xdr.zstd")]
)
def test_any_layout(site, chain, tmp_path, batch, folder, suffix, with_config):
    lean(site)
    write_lake(chain, tmp_path, ledgers_per_batch=batch, batches_per_partition=folder, suffix=suffix)
    if not with_config:
        (tmp_path / ".config.json").unlink()
    site.load(tmp_path, 5, 70, network=SIMULATED_PASSPHRASE)
    assert site.rows("events") == oracle.of_chain(chain, first=5, last=70)


def test_a_batch_larger_than_the_buffer(site, tmp_path):
    chain = Chain()
    for size in (1, 2, 5, 1):
        chain.close(event(contract("large"), ["blob"], bytes([size]) * (size << 20)))
    site.load(write_lake(chain, tmp_path, ledgers_per_batch=10), 2, 5)
    assert site.rows("events") == oracle.of_chain(chain)
    assert LakeReplay(tmp_path).meta(4) == chain.meta(4)


def test_a_config_saved_by_windows(own_lake):
    config = own_lake / ".config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert sequences(Lake(str(own_lake)), 2, 3) == [2, 3]


def test_a_lake_must_name_the_right_network(site, lake, own_lake):
    with pytest.raises(ChainError, match="holds the simulated network, not testnet"):
        site.load(lake, 2, 3, network="testnet")
    (own_lake / ".config.json").unlink()
    with pytest.raises(ConfigError, match="name it with --network"):
        Lake(str(own_lake))


def rezipped(change):
    return lambda path, other: path.write_bytes(zstandard.compress(change(zstandard.decompress(path.read_bytes()))))


DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "empty": lambda path, other: path.write_bytes(b""),
    "cut": lambda path, other: path.write_bytes(path.read_bytes()[:-20]),
    "not zstd": lambda path, other: path.write_bytes(b"<html>Not found</html>"),
    "another ledger": lambda path, other: path.write_bytes(other.read_bytes()),
    "cut XDR": rezipped(lambda raw: raw[:-4]),
    "extra XDR": rezipped(lambda raw: raw + bytes(4)),
    "no ledgers": rezipped(lambda raw: raw[:8] + bytes(4)),
    "altered header": rezipped(lambda raw: raw[:70] + bytes([raw[70] ^ 1]) + raw[71:]),
    "unknown version": rezipped(lambda raw: raw[:15] + b"\x09" + raw[16:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_object_is_named_and_what_precedes_it_is_kept(site, chain, lake, own_lake, damage):
    lean(site)
    key = LakeLayout().key(30)
    DAMAGE[damage](own_lake / key, own_lake / LakeLayout().key(31))
    with pytest.raises(SourceError, match=key):
        site.load(own_lake, 2, 50)
    assert site.rows("events") == oracle.of_chain(chain, last=29)
    assert site.table_status("events").gaps == Ranges([(30, 50)])
    site.load(lake, 2, 50)
    assert site.rows("events") == oracle.of_chain(chain, last=50)


def test_a_batch_that_ends_early(site, chain, tmp_path):
    with pytest.raises(MissingLedgerError, match=r"ledger 100 .* holds only 64 to 99"):
        site.load(write_lake(chain, tmp_path, ledgers_per_batch=64), 100, 110)


@pytest.fixture(scope="module")
def other_chain(tmp_path_factory):
    return write_lake(simulated_chain(60, genesis_time=1), tmp_path_factory.mktemp("other"))


def test_a_broken_link_inside_a_range(site, own_lake, other_chain):
    shutil.copy(other_chain / LakeLayout().key(10), own_lake / LakeLayout().key(10))
    with pytest.raises(ChainError, match="ledger 10 does not follow from 9"):
        site.load(own_lake, 2, 15)
    assert site.table_status("events").gaps == Ranges([(10, 15)])


@pytest.mark.parametrize("span", [(40, 45), (10, 19), (25, 30), (50, 55)], ids=["after", "before", "over", "apart"])
def test_a_broken_link_across_partitions(site, lake, other_chain, span):
    site.load(lake, 20, 39)
    before = site.dump()
    with pytest.raises(ChainError, match="another chain"):
        site.load(other_chain, *span, force=True)
    assert site.dump() == before


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        ("2027-01-15T08:00:10Z", "2027-01-15 08:00:24", (3, 5)),  # Ledger n closes 5 (n - 1) seconds past 08:00.
        ("2027/1/15 09:00:11+01:00", " 10 ", (4, 10)),
        ("01/02/2027", "10", None),
        ("2027-01-15t08:00:11 utc", "2027.01.15", (4, 99)),
        ("0", "1,000", (2, 1000)),
    ],
)
def test_dates_become_ledgers(site, lake, start, end, expected):
    def resolve():
        return resolve_span(
            Sources(site.settings(lake_url=str(lake))), parse_bound(start, is_end=False), parse_bound(end, is_end=True)
        )

    if expected:
        assert resolve() == expected
    else:
        with pytest.raises(ConfigError, match="year first"):
            resolve()


class Bucket(BaseHTTPRequestHandler):
    """Serves a folder as /bucket/lake/..., with S3's listing. Each object fails twice before it is served."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        query, path = parse_qs(url.query), self.server.folder / unquote(url.path).removeprefix("/bucket/lake/")
        self.server.tries[self.path] += 1
        self.server.signed |= "Authorization" in self.headers
        if "list-type" in query:
            prefix = query["prefix"][0]
            items = [
                f"<CommonPrefixes><Prefix>{prefix}{item.name}/</Prefix></CommonPrefixes>"
                if item.is_dir()
                else f"<Contents><Key>{prefix}{item.name}</Key><Size>1</Size>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                for item in (self.server.folder / prefix.removeprefix("lake/")).iterdir()
            ]
            # Some tools mark each folder with an empty object of its name.
            items.append(
                f"<Contents><Key>{prefix}</Key><Size>0</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            )
            return self.reply(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())
        if "forbidden" in url.query or not path.is_file():
            return self.reply(403 if "forbidden" in url.query else 404, b"")
        tries = self.server.tries[self.path]
        return self.reply(503, b"") if tries == 1 else self.reply(200, path.read_bytes(), cut=tries == 2)

    def reply(self, status, body, cut=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body[:-9] if cut else body)


@pytest.fixture
def bucket(lake, monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.folder, server.tries, server.signed = lake, Counter(), False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT", server.url)
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("url", ["{}/bucket/lake/", "s3://bucket/lake", "gs://bucket/lake"])
def test_remote_lakes_retry(bucket, url):
    lake = Lake(url.format(bucket.url))
    assert sequences(lake, 2, 60) == list(range(2, 61))
    assert lake.extent() == (None if url.startswith("{") else (2, 99))
    assert not bucket.signed
    with pytest.raises(MissingLedgerError, match=LakeLayout().key(100)):
        sequences(lake, 100, 100)


def test_folder_markers_are_not_batches(bucket, tmp_path):
    chain = simulated_chain(20, first=1000)
    bucket.folder = write_lake(chain, tmp_path)
    (tmp_path / ".config.json").unlink()
    (tmp_path / LakeLayout().key(64_000)).parent.mkdir()
    lake = Lake("s3://bucket/lake", chain.network)
    assert lake.extent() == (1000, 1019)
    assert sequences(lake, 1000, 1001) == [1000, 1001]


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_settings_for_another_store_do_not_redirect_the_public_lake(monkeypatch, variable):
    requests = []

    def server(name):
        return http_server(lambda request: requests.append((name, request.path, request.authorization)) or Response())

    with server("public") as public, server("dumps") as dumps:
        monkeypatch.setattr(object_store, "_PUBLIC_ENDPOINT", public)
        for name, value in {variable: dumps, "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}.items():
            monkeypatch.setenv(name, value)
        object_store.ObjectStore(PUBLIC_LAKES["mainnet"], signed=True).get("key")
    assert requests == [("public", "/v1.1/stellar/ledgers/pubnet/key", None)]


@pytest.mark.parametrize(
    ("url", "endpoint", "region"),
    [
        ("s3://aws-public-blockchain/a/b", "aws-public-blockchain.s3.us-east-2", "us-east-2"),
        ("https://aws-public-blockchain.s3.amazonaws.com/a/b/", "aws-public-blockchain.s3.us-east-2", "us-east-2"),
        ("https://s3.amazonaws.com/aws-public-blockchain/a/b", "aws-public-blockchain.s3.us-east-2", "us-east-2"),
        ("https://mine.s3.eu-west-1.amazonaws.com/a/b", "mine.s3.eu-west-1", "eu-west-1"),
        ("https://s3.eu-west-1.amazonaws.com/my.own/a/b", "s3.eu-west-1", "eu-west-1"),
    ],
)
def test_an_amazon_address_decides_the_endpoint_and_region(monkeypatch, url, endpoint, region):
    """Only the configuration is looked at. No request is made."""
    monkeypatch.setenv("AWS_REGION", "auto")
    store = object_store.ObjectStore(url)._store
    assert store.config.get("region") == region
    assert store.config["endpoint"].removesuffix("/my.own") == f"https://{endpoint}.amazonaws.com"
    assert str(store.prefix) == "a/b"


def test_a_web_servers_retry_after_is_honoured(lake):
    refused_until, too_early = [], []

    def answer(request):
        if not refused_until:
            refused_until.append(time.monotonic() + 2)
        elif time.monotonic() < refused_until[0]:
            too_early.append(request.path)
        else:
            return Response((lake / request.path[1:]).read_bytes())
        return Response(status=429, headers={"Retry-After": "2"})

    with http_server(answer) as url:
        assert sequences(Lake(url), 2, 3) == [2, 3]
    assert too_early == []


def test_a_token_in_a_lake_url_is_not_shown(bucket):
    with pytest.raises(SourceError, match="403") as refusal:
        Lake(f"{bucket.url}/bucket/lake?token=forbidden-0123456789")
    assert "0123456789" not in str(refusal.value)


def test_a_local_key_stays_in_its_folder_and_within_the_size_limit(tmp_path, monkeypatch):
    (tmp_path / "lake").mkdir()
    (tmp_path / "lake/inside").write_bytes(b"12345")
    (tmp_path / "outside").write_bytes(b"private")
    store = object_store.ObjectStore(str(tmp_path / "lake"))
    assert (bytes(store.get("inside")), store.get_range("inside", 3, 9)) == (b"12345", b"45")
    assert store.get("absent") is store.get(str(tmp_path / "outside")) is None
    for read in (store.get, lambda key: store.get_range(key, 0, 7)):
        with pytest.raises(SourceError, match="leaves the folder"):
            read("../outside")
    monkeypatch.setattr(object_store, "MAX_OBJECT_BYTES", 4)
    with pytest.raises(SourceError, match="larger than the limit"):
        store.get("inside")
