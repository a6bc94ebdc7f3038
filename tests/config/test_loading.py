"""A process loads its settings once, and plugins and child processes see the same values."""

import ast
import json
import subprocess
import sys
from pathlib import Path

from lumen_etl.config.environment import child_environment
from lumen_etl.config.settings import load_settings
from lumen_etl.testing.economy import POOL, TOKEN

ROOT = Path(__file__).parents[2]
ENTRY_POINTS = {
    "lumen_etl/pipeline/reading.py",
    "lumen_etl/cli/main.py",
    "lumen_etl/orchestration/process.py",  # It serves the processes that Dagster starts.
}


def loads_settings(node):
    """Constructing `Settings` reads the environment too."""
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in ("load_settings", "Settings")
    return isinstance(node, ast.alias) and node.name == "load_settings"


def test_only_entry_points_load_the_settings():
    sources = [path for package in ("lumen_etl", "api", "plugins") for path in (ROOT / package).rglob("*.py")]
    loaders = {
        str(path.relative_to(ROOT))
        for path in sources
        if path.parent != ROOT / "lumen_etl/config" and any(map(loads_settings, ast.walk(ast.parse(path.read_text()))))
    }
    assert "lumen_etl/cli/main.py" in loaders
    assert loaders <= ENTRY_POINTS


def test_an_option_wins_over_the_environment_and_a_blank_one_restores_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("PAGE_SIZE=7\nNETWORK=testnet\nSTART_LEDGER=9\n")
    monkeypatch.setenv("NETWORK", "futurenet")
    settings = load_settings(network="mainnet", page_size="")
    assert (settings.network, settings.page_size, settings.start_ledger) == ("mainnet", 1000, 9)


def test_a_child_in_another_folder_loads_the_same_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"CONTRACT_IDS={TOKEN},{POOL}\nPLUGINS_DIR=mine\n")
    for name, text in {"LAKE_URL": "lake", "STATE_INDEXING": "yes", "rpc_headers": "Key: secret"}.items():
        monkeypatch.setenv(name, text)
    settings = load_settings(network="testnet", rpc_headers="")
    environment = child_environment(settings)
    assert environment["STATE_INDEXING"] == "yes"
    assert "PAGE_SIZE" not in environment
    code = "from lumen_etl.config.settings import *; import json; print(json.dumps(load_settings().as_environment()))"
    (elsewhere := tmp_path / "elsewhere").mkdir()
    in_child = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=elsewhere, env=environment))
    assert in_child == settings.as_environment()
    assert (in_child["lake_url"], in_child["rpc_headers"]) == (str(tmp_path / "lake"), "")


def test_a_plugin_finds_the_settings_and_the_options_in_its_environment(site):
    (site.folder / ".env").write_text("page_size=7\nNETWORK=futurenet\nTHRESHOLD=5\nCOLOUR=red\n")
    (folder := site.folder / "plugins").mkdir()
    (folder / "reader.py").write_text(
        "import os\nprint(*(os.getenv(name) for name in ('PAGE_SIZE', 'NETWORK', 'THRESHOLD', 'COLOUR')))\n"
    )
    output = site.command("plugins", "new", "mine", "--network", "testnet", plugins_dir=folder, colour="blue")
    assert "7 testnet None blue" in output
