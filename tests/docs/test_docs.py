import re
import subprocess
import sys

import pytest

from lumen_etl import hookspecs
from lumen_etl.testing import Chain, account, contract, event, write_lake
from tests.support.feeds import moves
from tests.support.reference_pages import DOCS, regenerated


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda page: page.name)
def test_a_page_is_current_and_listed(page):
    assert page.read_text() == regenerated(page), "run `make format`"
    assert f"(docs/{page.name})" in (DOCS.parent / "README.md").read_text()


def test_every_route_and_hook_is_documented(site):
    with site.api() as api:
        paths = list(api.get("/openapi.json").json()["paths"])
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert len(paths) >= 30
    by_table = re.compile(r"(/tables|/contracts/\{contract_id\})/(" + "|".join(re.findall(r"### (\w+)", pages)) + ")")
    paths = [path for path in paths if not by_table.fullmatch(path)]
    assert [path for path in paths if not re.search(f"[` ]{re.escape(path)}`", pages)] == []
    hooks = [name for name, item in vars(hookspecs).items() if hasattr(item, "lumen_etl_spec")]
    assert hooks
    assert all(hook in (DOCS / "plugins.md").read_text() for hook in hooks)


def test_the_example_plugin_installs_and_builds_from_stored_events(site):
    source = python_examples("plugins.md")[0]
    assert len(source.splitlines()) <= 25
    owner, spender, chain = account("owner"), account("spender"), Chain()
    for amount in (5, 7):
        chain.close(
            event(contract("token"), ["approve", owner, spender], [amount, 0]), event(contract("x"), ["approve"])
        )
    site.load(write_lake(chain, site.folder / "lake"), 2, 3)

    packages = site.folder / "packages"
    (packages / "approvals-1.dist-info").mkdir(parents=True)
    (packages / "approvals-1.dist-info/METADATA").write_text("Name: approvals\nVersion: 1\n")
    (packages / "approvals-1.dist-info/entry_points.txt").write_text("[lumen_etl]\napprovals = approvals\n")
    (packages / "approvals.py").write_text(source)
    assert "allowances (latest of approvals" in site.command("plugins", "list", pythonpath=packages)
    assert "approvals: 2 rows, new" in site.command("rebuild", pythonpath=packages)
    assert site.query("select owner, spender, amount from allowances") == [
        {"owner": owner, "spender": spender, "amount": 7}
    ]

    (packages / "approvals.py").write_text("import absent")
    assert "the plugin approvals (approvals 1) did not load" in site.command(
        "plugins", "list", status=1, pythonpath=packages
    )


def test_the_dev_network_example_runs(tmp_path):
    example, _ = python_examples("testing.md")
    output = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert output.startswith("http://127.0.0.1:")
    assert len(list(tmp_path.glob("lake/*/*.xdr.zst"))) == 2


def test_the_history_archive_example_runs(tmp_path):
    _, example = python_examples("testing.md")
    subprocess.check_call([sys.executable, "-c", example], cwd=tmp_path)
    assert len(list(tmp_path.glob("archive/history/**/history-0000003f.json"))) == 1


def test_the_example_extension_and_test_run(tmp_path):
    plugin, test, extension = python_examples("plugins.md")
    (tmp_path / "approvals.py").write_text(plugin)
    check = """
from lumen_etl.testing import account, contract, event, rows_of
(row,) = rows_of(my_amm, event(contract("pool"), ["exchanged", account("a")], {"got": 2, "paid": 3}))
print(row["protocol"], row["sell_amount"], row["buy_amount"])"""
    program = f"{test}\ntest_an_approval()\n{extension}{check}"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "my_amm 3 2\n"


def test_the_clients_example_runs_twice(fed, tmp_path):
    (example,) = python_examples("feed-a-database.md")
    command = [sys.executable, "-c", example.replace("http://127.0.0.1:8080", str(fed[1].base_url))]
    assert [int(subprocess.check_output(command, cwd=tmp_path)) for _ in range(2)] == [len(moves()), 0]
