"""Reading an archive over HTTP, S3 and GCS from a server on this machine, and resuming after a break."""

import shutil
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import stamina

from lumen_etl.errors import SourceError
from lumen_etl.net import object_store
from lumen_etl.sources.archive import HistoryArchive, disk
from tests.support.archives import as_rows, bucket_paths, read_frames


class Files(BaseHTTPRequestHandler):
    """Serves a folder as /bucket/archive/..., with ranges. The server's attributes decide how it misbehaves."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        if self.server.answers_head:
            self.start_reply()
        else:
            self.send_error(405)

    def do_GET(self):
        server, body = self.server, self.start_reply()
        if "bucket-" in unquote(self.path):
            body = body[: min(server.bytes_per_reply, server.bytes_left)]
            server.bytes_left -= len(body)
            server.bytes_sent += len(body)
        self.wfile.write(body)

    def start_reply(self):
        """Sends the status and the headers, and returns the body."""
        path = self.server.folder / unquote(self.path).removeprefix("/bucket/archive/")
        if not path.is_file():
            self.send_error(404)
            return b""
        body, asked = path.read_bytes(), self.headers["Range"] if self.server.takes_ranges else None
        first, _, last = (asked or "0-").removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last or len(body)) + 1]
        self.send_response(200 if not asked else 206 if part else 416)
        if asked:
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("ETag", '"1"')
        self.end_headers()
        return part


@pytest.fixture
def server(copy, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server, stamina.set_testing(True, attempts=3):
        server.folder, server.takes_ranges, server.answers_head = copy, True, True
        server.bytes_per_reply = server.bytes_left = 1 << 30
        server.bytes_sent = 0
        address = f"http://127.0.0.1:{server.server_port}"
        server.url = f"{address}/bucket/archive"
        for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "GOOGLE_BASE_URL"):
            monkeypatch.setenv(name, address)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def expected(archive):
    return as_rows(read_frames(archive))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def cached(cache):
    return list(cache.rglob("*.gz"))


def total_size(folder, ledger=None):
    return sum(path.stat().st_size for path in bucket_paths(folder, ledger))


def interrupt(server, cache, url=None, ledger=None):
    """Reads the archive from a server that stops sending buckets halfway, and then mends the server."""
    server.bytes_left = total_size(server.folder, ledger) // 2
    with pytest.raises(SourceError, match=r"could not read bucket/.*xdr.gz from the history archive"):
        read_frames(url or server.url, ledger=ledger, cache=cache)
    server.bytes_left, server.bytes_sent = 1 << 30, 0


@pytest.mark.parametrize("url", ["{}", "s3://bucket/archive", "gs://bucket/archive"])
def test_an_interrupted_download_fetches_only_the_rest(server, cache, expected, monkeypatch, url):
    monkeypatch.setattr(object_store, "_RANGE_BYTES", 300)
    interrupt(server, cache, url.format(server.url))
    kept = sum(path.stat().st_size for path in cached(cache))
    assert kept > total_size(server.folder) // 2 - 300
    assert as_rows(read_frames(url.format(server.url), cache=cache)) == expected
    assert server.bytes_sent == total_size(server.folder) - kept
    assert cached(cache) == []


def test_a_connection_that_keeps_breaking_goes_on_where_it_stopped(server, cache, expected):
    server.bytes_per_reply = 100
    assert as_rows(read_frames(server.url, cache=cache)) == expected
    assert server.bytes_sent == total_size(server.folder)


@pytest.mark.parametrize("feature", ["takes_ranges", "answers_head"])
def test_a_plainer_server_can_resume_too(server, cache, expected, feature):
    setattr(server, feature, False)
    interrupt(server, cache)
    assert as_rows(read_frames(server.url, cache=cache)) == expected


def test_progress_counts_every_byte_before_the_first_batch(server, cache):
    reader, reports = HistoryArchive(server.url, cache=cache), []
    with closing(reader.entries(reader.checkpoint(), progress=lambda *report: reports.append(report))) as entries:
        next(entries)
    assert reports == sorted(set(reports))
    assert reports[-1] == (total_size(server.folder),) * 2


def test_downloads_stay_until_the_last_batch_is_taken(server, cache, expected):
    reader = HistoryArchive(server.url, cache=cache)
    with closing(reader.entries(reader.checkpoint())) as entries:
        next(entries)
        with pytest.raises(SourceError, match="another process is already downloading"):
            read_frames(server.url, cache=cache)
    server.bytes_left = 0
    assert as_rows(read_frames(server.url, cache=cache)) == expected


def test_another_checkpoints_downloads_are_removed(server, cache):
    interrupt(server, cache, ledger=63)
    interrupt(server, cache)
    assert {f"bucket-{path.name}" for path in cached(cache)} <= {path.name for path in bucket_paths(server.folder)}


def test_a_damaged_cache_is_downloaded_again(server, cache, expected):
    interrupt(server, cache)
    for path in cached(cache):
        path.write_bytes(path.read_bytes()[:20] + bytes(30))
    assert as_rows(read_frames(server.url, cache=cache)) == expected


def test_a_wrong_download_is_named_and_not_kept(server, cache, expected):
    other, *_, path = bucket_paths(server.folder)
    sound = path.read_bytes()
    shutil.copy(other, path)
    with pytest.raises(SourceError, match=f"{path.name}.*hash"):
        read_frames(server.url, cache=cache)
    path.write_bytes(sound)
    server.bytes_sent = 0
    assert as_rows(read_frames(server.url, cache=cache)) == expected
    assert server.bytes_sent == len(sound)


def test_nothing_is_downloaded_if_a_bucket_is_missing(server, cache):
    (path := bucket_paths(server.folder)[-1]).unlink()
    with pytest.raises(SourceError, match=f"has no .*{path.name}"):
        read_frames(server.url, cache=cache)
    assert server.bytes_sent == 0


def test_nothing_is_downloaded_without_room_for_it(server, cache, monkeypatch):
    monkeypatch.setattr(disk, "RESERVED_BYTES", 1 << 60)
    with pytest.raises(SourceError, match=f"needs another .* MiB in {cache}"):
        read_frames(server.url, cache=cache)
    assert server.bytes_sent == 0


def test_a_cache_that_cannot_be_made_is_named(server, cache):
    cache.touch()
    with pytest.raises(SourceError, match=f"could not use the folder {cache}"):
        read_frames(server.url, cache=cache)
