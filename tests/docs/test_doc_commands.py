"""The docs' shell commands, run on the sample of mainnet, which the dev network replays."""

import re
import shlex
import shutil
import subprocess

import pytest
import typer.main

from lumen_etl.cli.main import app
from lumen_etl.store.postgres.cluster import install_postgres
from lumen_etl.testing import DevRpc, LakeReplay
from lumen_etl.testing.economy import USERS
from tests.real_data.test_real_data import FIRST, LAST, sample, sample_lake  # noqa: F401
from tests.support.installs import PROJECT

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
# These never end, so here only their options are checked. Other tests run them.
SERVICES = {"up", "dev", "serve", "worker", "devnet"}
# These need the network, a program that is no dependency, or minutes.
NOT_RUN = "make ", "pip ", "pytest ", "python -m ", "duckdb ", "export ", "dagster-"
# A replayed lake holds no contract's code and none of the tutorial's tables, and it has no history archive.
ONLY_PARSED = "lumen-etl inspect", "lumen-etl plugins preview", "lumen-etl snapshot", "WORKER_RUNS="


def commands():
    for page in PAGES:
        for block in re.findall(r"^ *```sh\n(.*?)```", page.read_text(), re.DOTALL | re.MULTILINE):
            yield from (line.strip() for line in block.replace("\\\n", " ").splitlines() if line.strip())


def arguments_of(line):
    words = shlex.split(line.removeprefix("KEY=$(").removesuffix(")"), comments=True)
    return words[words.index("lumen-etl") + 1 :] if "lumen-etl" in words else None


def check_options(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("lumen-etl", arguments)


def test_the_docs_commands(site, new_site, sample_lake):  # noqa: F811
    if not shutil.which("curl"):
        pytest.skip("there is no curl on PATH")
    site.options["partition_ledgers"] = ""
    site.load(sample_lake, FIRST, LAST, partition_ledgers=None)
    token, restored = site.value("select contract_id from transfers where asset = 'native'"), new_site("template0")
    variables = {
        "key": "",
        "xlm": token,
        "usdc": site.value("select contract_id from transfers where asset like 'USDC:GA5Z%%'"),
        "new_database_url": restored.url,
        "path": f"{install_postgres()}:{site.environment()['PATH']}",
    }
    with (
        DevRpc(LakeReplay(sample_lake)) as rpc,
        site.api(rpc_url=rpc.url, webhook_allow_private_targets="loopback") as api,
    ):
        site.options |= {"rpc_url": rpc.url, "lake_url": sample_lake}
        samples = {
            "localhost:8080": str(api.base_url),
            "localhost:8000": rpc.url,
            "https://example.com": rpc.url,
            "gs://bucket/ledgers": str(sample_lake),
            "C…": token,
            "G…": USERS[0],
            "NEXT_CURSOR&wait=30": api.get("/v1/tables/transfers/rows?limit=1").json()["next_cursor"],
        }
        ran = []
        for written in dict.fromkeys(commands()):
            line = re.sub("|".join(map(re.escape, samples)), lambda found: samples[found[0]], written)
            if line.startswith(NOT_RUN):
                continue
            hosts = set(re.findall(r"\w://([^/:\s'\"]+)", line.partition(" #")[0]))
            assert hosts <= {"127.0.0.1"}, f"give this command a local stand-in in `samples`: {written}"
            if (arguments := arguments_of(line)) is not None:
                check_options([*arguments])
                if arguments[0] in SERVICES or line.startswith(ONLY_PARSED):
                    continue
                output = site.command(*arguments)
                if key := re.search(r"lqk_\S+", output):
                    variables["key"] = key[0]
            else:
                line = line.replace("curl ", "curl --silent --fail-with-body --noproxy '*' --max-time 10 ")
                line = line.replace("10 -N", "1")
                environment = site.environment(**variables)
                result = subprocess.run(
                    line, shell=True, cwd=site.folder, env=environment, capture_output=True, text=True
                )
                is_expected = (
                    "-N" in written and "event: types" in result.stdout
                ) or "sac_not_supported" in result.stdout
                assert result.returncode == 0 or is_expected, (written, result)
            ran.append(written)
    assert len(ran) >= 20
    assert restored.dump() == site.dump()
    assert "agree with their digests" in restored.command("verify", partition_ledgers="")
