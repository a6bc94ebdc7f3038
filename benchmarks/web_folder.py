"""Serves a folder over HTTP on loopback, with ranges. It has its own process, so that it never slows its client."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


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
            path, wanted = folder / self.path[1:], self.headers["range"]
            first, last = map(int, wanted[6:].split("-")) if wanted else (0, path.stat().st_size - 1)
            sizes.append(last - first + 1)
            self.send_response_only(206 if wanted else 200)
            self.send_header("content-length", str(last - first + 1))
            self.end_headers()
            with path.open("rb") as file:
                file.seek(first)
                self.wfile.write(file.read(last - first + 1))

    ThreadingHTTPServer.request_queue_size = 64  # With the default of 5, a burst of connections waits for a second.
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
    print(len(sizes), sum(sizes))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
