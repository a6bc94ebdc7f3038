"""A real nginx in front of a test's server, with its default buffering."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from lumen_etl.cli.ports import unused_address
from lumen_etl.cli.services import answers
from tests.support.harness import wait_until

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    gzip on;
    server {{
        listen {address};
        location = /ready {{ default_type text/plain; return 200 "ready"; }}
        location / {{
            proxy_pass http://{upstream};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        }}
    }}
}}
"""


@contextmanager
def nginx(upstream, folder):
    """Yields the URL of a proxy for the server at the address `upstream`. It logs to `access.log` in `folder`."""
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("there is no nginx on PATH")
    address = unused_address()
    (folder / "nginx.conf").write_text(CONFIG.format(address=address, upstream=upstream))
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"])
    try:
        wait_until(lambda: process.poll() is not None or answers(f"http://{address}/ready"))
        assert process.poll() is None, (folder / "error.log").read_text()
        yield f"http://{address}"
    finally:
        process.kill()
        process.wait()
