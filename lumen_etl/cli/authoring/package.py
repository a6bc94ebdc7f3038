"""Implements `plugins new`, which writes an installable plugin with a test, from an example or a contract's events."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path

from lumen_etl.chain.addresses import is_contract
from lumen_etl.cli.authoring.event_tables import from_events
from lumen_etl.cli.commands.inspect import fetch_interface
from lumen_etl.cli.ports import local_url
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError
from lumen_etl.pipeline.plugins.catalog import load_catalog
from lumen_etl.pipeline.plugins.discovery import load_plugins
from lumen_etl.pipeline.plugins.validation import INPUTS

_MAX_NAME_CHARS = 24

_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "lumen-etl-{dashed}"
version = "0.1.0"
requires-python = ">=3.11"

[project.entry-points.lumen_etl]
{name} = "{module}"

[tool.hatch.build.targets.wheel]
packages = ["src/{module}"]

[tool.pytest.ini_options]
pythonpath = ["src"]
"""

_EXAMPLE = '''\
"""A Lumen ETL plugin. Change the table to suit you. Once it is released, raise `version` when rows change."""

import polars as pl

from lumen_etl.plugin import Address, Amount, hookimpl, table, topic, value


@table(
    version=1,
    events="transfer",
    columns=[Address("sender"), Address("recipient"), Amount("amount")],
    indexes=["sender"],
)
def {name}(events: pl.DataFrame) -> pl.DataFrame:
    """One row for each plain transfer."""
    return events.select(
        "event_id",
        sender=topic(1).address(),
        recipient=topic(2).address(),
        amount=value().i128(),
    ).drop_nulls()


@hookimpl
def register_tables():
    return [{name}]
'''

_EXAMPLE_TEST = """\
from lumen_etl.testing import account, contract, event, rows_of

from {module} import {name} as under_test


def test_a_transfer_makes_a_row_and_other_shapes_make_none():
    token, alice, bob = contract("token"), account("alice"), account("bob")
    rows = rows_of(under_test, event(token, ["transfer", alice, bob], 100), event(token, ["transfer"], "odd"))
    assert rows == [{{"contract_id": token, "sender": alice, "recipient": bob, "amount": 100}}]
"""
_NAMES_IN_TEMPLATE = {"pl", "hookimpl", "table", "topic", "topic_count", "value", "register_tables", *INPUTS}


def create_plugin(settings: Settings, folder_name: str, contract: str | None) -> None:
    """Writes a plugin into a new folder. With a contract or a WASM file, it has a table for each declared event."""
    folder, name = Path(folder_name), folder_name.lower().replace("-", "_")
    if not re.fullmatch(f"[a-z][a-z0-9_]{{0,{_MAX_NAME_CHARS - 1}}}", name):
        raise ConfigError(
            f"a plugin's name is up to {_MAX_NAME_CHARS} letters, digits, _ and -, and starts with a letter"
        )
    taken = {spec.name for spec in load_catalog(settings.plugins_dir).specs} | {
        p.name for p in load_plugins(settings.plugins_dir)
    }
    module = f"lumen_etl_{name}"
    if keyword.iskeyword(name) or name in taken | _NAMES_IN_TEMPLATE or find_spec(module):
        raise ConfigError(f"the name {name} is taken; choose another")
    if folder.exists():
        raise ConfigError(f"{folder} exists already; choose another name, or move it")
    names = {"name": name, "module": module, "dashed": name.replace("_", "-")}
    source, test, tables = _EXAMPLE.format(**names), _EXAMPLE_TEST.format(**names), [name]
    if contract is not None:
        interface = fetch_interface(settings, contract)[1]
        if not interface.events:
            raise ConfigError("its spec declares no events, as none did before protocol 23; start without --contract")
        address = contract.strip().upper()
        source, test, tables = from_events(
            interface, address if is_contract(address) else None, name, module, taken | _NAMES_IN_TEMPLATE
        )
    files = {
        "pyproject.toml": _PYPROJECT.format(**names),
        f"src/{module}/__init__.py": source,
        f"tests/test_{name}.py": test,
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    print(f"Wrote {folder}/src/{module}/__init__.py, with {', '.join(tables)}. Next:\n")
    print(f"  pip install -e ./{folder} pytest\n  pytest {folder}\n  lumen-etl dev")
    print(f"  curl {local_url(settings.api_bind_addr)}/tables/{tables[0]}")
