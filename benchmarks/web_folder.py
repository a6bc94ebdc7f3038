"""Serves a folder over HTTP on loopback. It has its own process, so that it never slows its client.

It answers ranges and takes uploads, which is enough for it to stand in for S3 with a single writer.
"""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


@dataclass
class Sent:
    replies: int = 0
    bytes: int = 0


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, Sent]]:
    """Yields the folder's URL, and the totals of what was sent, which are filled in when the block ends."""
    command, sent = [sys.executable, __file__, str(folder)], Sent()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield server.stdout.readline().strip(), sent
        sent.replies, sent.bytes = map(int, server.communicate()[0].split())


def _serve(folder: Path) -> None:
    """Prints the URL, serves until standard input closes, and prints the number of replies and their bytes."""
    sizes: list[int] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            if "list-type" in self.path:
                return self._reply(200, b"<ListBucketResult></ListBucketResult>")
            if not self._file.is_file():
                return self._reply(404)
            wanted, size = self.headers["range"], self._file.stat().st_size
            start, _, end = (wanted or "bytes=0-")[6:].partition("-")
            first, last = int(start), min(int(end or size), size - 1)
            with self._file.open("rb") as file:
                file.seek(first)
                body = file.read(last - first + 1)
            sizes.append(len(body))
            return self._reply(206 if wanted else 200, body, f"bytes {first}-{last}/{size}")

        def do_HEAD(self) -> None:
            self.do_GET()

        def do_PUT(self) -> None:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(self.rfile.read(int(self.headers["content-length"])))
            self._reply(200)

        @property
        def _file(self) -> Path:
            return folder / unquote(self.path[1:])

        def _reply(self, status: int, body: bytes = b"", content_range: str = "") -> None:
            self.send_response_only(status)
            self.send_header("content-length", str(len(body)))
            self.send_header("etag", '"1"')
            if status == 206:
                self.send_header("content-range", content_range)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    ThreadingHTTPServer.request_queue_size = 64  # With the default of 5, a burst of connections waits for a second.
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
    print(len(sizes), sum(sizes))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
