"""Declares the commands and their options, and loads the settings that each command is passed.

Each command imports its body from `cli.commands` only when it runs, so that `--help` and `status` start quickly.
"""

import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from lumen_etl import __version__
from lumen_etl.chain.ranges import FIRST_LEDGER, LAST_LEDGER, Span
from lumen_etl.cli.options import Archive, Contracts, Extract, Factories, Lake, Network, Rpc, Tables, Wasms
from lumen_etl.errors import NEEDS_A_PERSON, ChainError, LumenError
from lumen_etl.runtime.startup import leave_cores_to_postgres, tune_process

if TYPE_CHECKING:
    from lumen_etl.config.settings import Settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
plugins = typer.Typer(no_args_is_help=True, help="List, create and preview plugins, and drop their tables.")
app.add_typer(plugins, name="plugins")
keys = typer.Typer(no_args_is_help=True, help="Create, list and revoke API keys.")
app.add_typer(keys, name="keys")

_BOUND_HELP = "A ledger, or a date or time such as 2026-06-19 or 2026-06-19T12:00Z."


def _load_settings(**options: str | list[str] | None) -> "Settings":
    """Loads a command's settings. Its options, named by field, override them, except those that are None."""
    from lumen_etl.config.environment import expose_env_file_to_plugins, expose_to_plugins
    from lumen_etl.config.settings import load_settings

    given = {name: value for name, value in options.items() if value is not None}
    overrides = {name: value if isinstance(value, str) else ",".join(value) for name, value in given.items()}
    settings = load_settings(**overrides)
    expose_env_file_to_plugins()
    expose_to_plugins(**overrides)
    return settings


def _starting_private_server(settings: "Settings") -> AbstractContextManager[None]:
    """Returns a context that starts the private server, if the settings use it, while the command makes its imports."""
    from lumen_etl.store.postgres.cluster import Cluster

    return nullcontext() if settings.database_url else Cluster(settings.lumen_home).starting()


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Index Stellar and Soroban contract data into PostgreSQL. Options can also be set in the environment or .env."""
    if version:
        print(__version__)
        raise typer.Exit


@app.command()
def demo() -> None:
    """Run every service on a simulated chain. It needs no Stellar endpoint, and never touches DATABASE_URL."""
    from lumen_etl.cli.commands.demo import IGNORED_SETTINGS, run_demo

    run_demo(_load_settings(**dict.fromkeys(IGNORED_SETTINGS, "")))


@app.command()
def up(
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    contract: Contracts = None,
    factory: Factories = None,
    wasm: Wasms = None,
    table: Tables = None,
    snapshot: Annotated[bool, typer.Option("--snapshot", help="Also load a snapshot, unless there is one.")] = False,
    archive: Archive = None,
) -> None:
    """Run the database, the follower, the API, the webhook dispatcher and Dagster, until Ctrl-C."""
    from lumen_etl.cli.commands.up import run_up

    settings = _load_settings(
        network=network,
        rpc_url=rpc,
        lake_url=lake,
        extract_url=extract,
        contract_ids=contract,
        factory_ids=factory,
        wasm_hashes=wasm,
        tables=table,
        history_archive_url=archive,
    )
    run_up(settings, with_snapshot=snapshot)


@app.command()
def dev(
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    contract: Contracts = None,
    factory: Factories = None,
    wasm: Wasms = None,
    follow: Annotated[
        bool | None,
        typer.Option(
            "--follow/--no-follow",
            help="Whether to index new ledgers. By default it does, unless the database holds only a backfill and no "
            "RPC server is given.",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=86_400, help="Seconds after which one call of a plugin's code counts as endless."),
    ] = 20,
) -> None:
    """Run what `up` runs, and apply each save of a plugin: show its row diff, rebuild its tables and reload."""
    from lumen_etl.cli.commands.dev import run_dev

    settings = _load_settings(
        network=network,
        rpc_url=rpc,
        lake_url=lake,
        extract_url=extract,
        contract_ids=contract,
        factory_ids=factory,
        wasm_hashes=wasm,
    )
    run_dev(settings, follow=follow, timeout_secs=timeout)


@app.command()
def backfill(
    start: Annotated[str, typer.Option("--from", envvar="BACKFILL_FROM", help=_BOUND_HELP)],
    end: Annotated[str, typer.Option("--to", envvar="BACKFILL_TO", help=f"{_BOUND_HELP} It is included.")],
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    contract: Contracts = None,
    factory: Factories = None,
    wasm: Wasms = None,
    table: Tables = None,
    force: Annotated[bool, typer.Option("--force", help="Also redo the ledgers that are stored already.")] = False,
) -> None:
    """Index what is missing in a range of ledgers. The work is recorded as Dagster runs."""
    settings = _load_settings(
        network=network,
        rpc_url=rpc,
        lake_url=lake,
        extract_url=extract,
        contract_ids=contract,
        factory_ids=factory,
        wasm_hashes=wasm,
        tables=table,
    )
    with _starting_private_server(settings):
        from lumen_etl.cli.commands.backfill import run_backfill

        run_backfill(settings, start, end, force=force)


@app.command()
def snapshot(
    archive: Archive = None,
    ledger: Annotated[
        int | None, typer.Option(min=0, max=LAST_LEDGER, help="The checkpoint to load. By default, the newest.")
    ] = None,
    network: Network = None,
    contract: Contracts = None,
    factory: Factories = None,
    wasm: Wasms = None,
    force: Annotated[bool, typer.Option("--force", help="Load it even if it, or a later one, is loaded.")] = False,
    if_missing: Annotated[bool, typer.Option("--if-missing", help="Do nothing if any snapshot is loaded.")] = False,
) -> None:
    """Fill the latest tables with every balance, storage entry and interface, from a history archive."""
    from lumen_etl.cli.commands.snapshot import run_snapshot

    settings = _load_settings(
        network=network, history_archive_url=archive, contract_ids=contract, factory_ids=factory, wasm_hashes=wasm
    )
    run_snapshot(settings, ledger, force=force, if_missing=if_missing)


@app.command()
def rebuild(
    table: Annotated[str | None, typer.Argument(help="Rebuild only this table and those built from it.")] = None,
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    force: Annotated[bool, typer.Option("--force", help="Also redo the ledgers that are up to date.")] = False,
) -> None:
    """Build new or changed plugin tables from the stored events. Only one stored by `--table` needs a source."""
    from lumen_etl.cli.commands.rebuild import run_rebuild

    settings = _load_settings(network=network, rpc_url=rpc, lake_url=lake, extract_url=extract)
    run_rebuild(settings, table, force=force)


@app.command()
def verify(
    start: Annotated[int, typer.Option("--from", min=0, help="Start with this ledger's partition.")] = FIRST_LEDGER,
    end: Annotated[
        int, typer.Option("--to", min=0, max=LAST_LEDGER, help="End with this ledger's partition.")
    ] = LAST_LEDGER,
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    stored_only: Annotated[bool, typer.Option("--stored-only", help="Do not compare with the chain.")] = False,
    repair: Annotated[bool, typer.Option("--repair", help="Redo the ledgers that are damaged.")] = False,
) -> None:
    """Check stored rows against their digests and, given a source of ledgers, against the chain."""
    from lumen_etl.cli.commands.verify import run_verify

    settings = _load_settings(network=network, rpc_url=rpc, lake_url=lake, extract_url=extract)
    run_verify(settings, Span(start, end), stored_only=stored_only, repair=repair)


@app.command()
def follow(
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
    extract: Extract = None,
    contract: Contracts = None,
    factory: Factories = None,
    wasm: Wasms = None,
    table: Tables = None,
) -> None:
    """Index each new ledger as it closes. A second follower waits, and takes over if the first stops."""
    leave_cores_to_postgres()
    from lumen_etl.cli.commands.follow import run_follower

    run_follower(
        _load_settings(
            network=network,
            rpc_url=rpc,
            lake_url=lake,
            extract_url=extract,
            contract_ids=contract,
            factory_ids=factory,
            wasm_hashes=wasm,
            tables=table,
        )
    )


@app.command()
def worker(network: Network = None, rpc: Rpc = None, lake: Lake = None, extract: Extract = None) -> None:
    """Execute queued backfill runs, so that several machines can share a backfill. See WORKER_RUNS."""
    from lumen_etl.cli.commands.worker import run_worker

    run_worker(_load_settings(network=network, rpc_url=rpc, lake_url=lake, extract_url=extract))


@app.command()
def serve(
    network: Network = None,
    rpc: Rpc = None,
    bind: Annotated[str | None, typer.Option(help="HOST:PORT to listen on. [API_BIND_ADDR]")] = None,
) -> None:
    """Serve the HTTP API."""
    from lumen_etl.cli.commands.serve import run_server

    run_server(_load_settings(network=network, rpc_url=rpc, api_bind_addr=bind))


@app.command()
def dispatch(network: Network = None) -> None:
    """Send webhooks. Several dispatchers can run at once, and share the work."""
    from lumen_etl.cli.commands.serve import run_dispatcher

    run_dispatcher(_load_settings(network=network))


@app.command()
def dump(
    tables: Annotated[list[str] | None, typer.Argument(help="The tables to dump. By default, all of them.")] = None,
    out: Annotated[str | None, typer.Option(help="Where to write: a path, s3:// or gs://. [DUMP_URL]")] = None,
    network: Network = None,
) -> None:
    """Bring Parquet dumps and their signed manifests up to date."""
    from lumen_etl.cli.commands.dump import run_dump

    settings = _load_settings(network=network, dump_url=out)
    run_dump(settings, tables or [])


@app.command("extract")
def write_extract(
    start: Annotated[
        str | None, typer.Option("--from", help=f"{_BOUND_HELP} By default, the extract's first ledger.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", help=f"{_BOUND_HELP} It is included. By default, the source's newest ledger.")
    ] = None,
    out: Annotated[str | None, typer.Option(help="Where to write: a path, s3:// or gs://. [EXTRACT_OUT_URL]")] = None,
    table: Annotated[list[str] | None, typer.Option(help="Also keep this plugin table; repeat it for more.")] = None,
    network: Network = None,
    rpc: Rpc = None,
    lake: Lake = None,
) -> None:
    """Write every raw input of a range of ledgers as Parquet, for use as a quick source. It needs no database."""
    from lumen_etl.cli.commands.extract import run_extract

    settings = _load_settings(network=network, rpc_url=rpc, lake_url=lake, extract_out_url=out)
    run_extract(settings, start, end, table or [])


@app.command()
def mcp(network: Network = None, rpc: Rpc = None) -> None:
    """Serve the Model Context Protocol on standard input and output."""
    from lumen_etl.cli.commands.serve import run_mcp

    run_mcp(_load_settings(network=network, rpc_url=rpc))


@app.command()
def inspect(
    contract: Annotated[str, typer.Argument(help="A contract address, or a WASM file.")],
    network: Network = None,
    rpc: Rpc = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a contract's functions, events and types. It needs no database."""
    from lumen_etl.cli.commands.inspect import show_interface

    settings = _load_settings(network=network, rpc_url=rpc)
    show_interface(settings, contract, as_json=as_json)


@app.command()
def status(
    network: Network = None, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what needs attention, the lag, and which ledgers the tables hold."""
    from lumen_etl.cli.commands.status import show_status

    settings = _load_settings(network=network)
    show_status(settings, as_json=as_json)


@app.command()
def skip(
    start: Annotated[int, typer.Option("--from", help="The first ledger.")],
    end: Annotated[int, typer.Option("--to", help="The last ledger, included.")],
    table: Annotated[str | None, typer.Option(help="Give up only on this table's gaps.")] = None,
    network: Network = None,
) -> None:
    """Give up on the gaps in a range, so that nothing waits for them or tries to fill them."""
    from lumen_etl.cli.commands.skip import skip_gaps

    settings = _load_settings(network=network)
    skip_gaps(settings, start, end, table)


@app.command()
def reset(
    network: Network = None, yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False
) -> None:
    """Delete all indexed data of a network and start over, as after a testnet reset."""
    from lumen_etl.cli.commands.reset import reset_database

    settings = _load_settings(network=network)
    reset_database(settings, confirmed=yes)


@app.command()
def sql(
    query: Annotated[str | None, typer.Argument(help="Run this SQL and exit.")] = None,
    network: Network = None,
    url: Annotated[
        bool, typer.Option("--url", help="Print the database's URL, and stay only if the server would otherwise stop.")
    ] = False,
) -> None:
    """Open psql on the database."""
    from lumen_etl.cli.commands.sql import print_url, run_psql

    settings = _load_settings(network=network)
    if url:
        print_url(settings)
    else:
        run_psql(settings, query)


@app.command()
def devnet(
    bind: Annotated[str, typer.Option(help="HOST:PORT to listen on.")] = "127.0.0.1:8000",
    lake: Annotated[str | None, typer.Option(help="Replay this lake, in place of a simulated chain.")] = None,
    history: Annotated[int, typer.Option(min=1, help="How many ledgers have closed when it starts.")] = 100,
    interval: Annotated[float, typer.Option(min=0.01, help="Seconds between ledgers.")] = 5,
    retention: Annotated[int, typer.Option(min=1, help="How many ledgers the RPC server keeps.")] = 120_960,
    fault_rate: Annotated[float, typer.Option(min=0, max=1, help="The share of requests that fail.")] = 0,
    write_lake: Annotated[str | None, typer.Option(help="Also write the simulated ledgers to this folder.")] = None,
    write_archive: Annotated[str | None, typer.Option(help="Also write a history archive to this folder.")] = None,
    genesis: Annotated[int | None, typer.Option(help="The Unix time of ledger 1, to reproduce the same chain.")] = None,
) -> None:
    """Serve a simulated Stellar RPC server, for development and tests."""
    from lumen_etl.cli.commands.devnet import run_devnet

    run_devnet(bind, lake, history, interval, retention, fault_rate, write_lake, write_archive, genesis)


@app.command()
def prepare() -> None:
    """Compile the decoder and fetch the private PostgreSQL now, rather than on first use."""
    from lumen_etl.cli.commands.prepare import run_prepare

    run_prepare(_load_settings())


@plugins.command("list")
def list_plugins() -> None:
    """Show the installed plugins and their tables."""
    from lumen_etl.cli.commands.plugins import show_plugins

    show_plugins(_load_settings())


@plugins.command("new")
def new_plugin(
    name: Annotated[str, typer.Argument(help="The name of the plugin and of its new folder.")],
    contract: Annotated[
        str | None, typer.Option(help="Make a table for each event of this contract or WASM file.")
    ] = None,
    network: Network = None,
    rpc: Rpc = None,
) -> None:
    """Write an installable plugin, with a test."""
    from lumen_etl.cli.authoring.package import create_plugin

    settings = _load_settings(network=network, rpc_url=rpc)
    create_plugin(settings, name, contract)


@plugins.command("preview")
def preview_plugin(
    name: Annotated[str, typer.Argument(help="A plugin, or one table.")],
    start: Annotated[int, typer.Option("--from", help="The first ledger.")],
    end: Annotated[int, typer.Option("--to", help="The last ledger, included.")],
    examples: Annotated[int, typer.Option(min=0, help="How many added, changed and removed rows to show.")] = 5,
    network: Network = None,
) -> None:
    """Show the rows that a rebuild would add, change and remove. It writes nothing."""
    from lumen_etl.cli.commands.plugins import show_preview

    settings = _load_settings(network=network)
    show_preview(settings, name, start, end, examples)


@plugins.command("drop")
def drop_plugin_table(
    table: str,
    network: Network = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a table whose plugin is no longer installed."""
    from lumen_etl.cli.commands.plugins import drop_table

    settings = _load_settings(network=network)
    drop_table(settings, table, confirmed=yes)


@keys.command("create")
def create_api_key(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Let the key manage other keys.")] = False,
    rate_limit: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Requests a minute; 0 is unlimited.")] = 60,
    tier: Annotated[str, typer.Option(help="Any label, for your own use.")] = "free",
    network: Network = None,
) -> None:
    """Make a key, and print only the key on standard output."""
    from lumen_etl.cli.commands.keys import create_key

    settings = _load_settings(network=network)
    create_key(settings, name, admin=admin, rate_limit=rate_limit, tier=tier)


@keys.command("list")
def list_api_keys(network: Network = None) -> None:
    """Show every key's prefix, state and limit."""
    from lumen_etl.cli.commands.keys import list_keys

    list_keys(_load_settings(network=network))


@keys.command("revoke")
def revoke_api_key(
    key: Annotated[str, typer.Argument(help="The key's prefix or name.")], network: Network = None
) -> None:
    """Revoke a key."""
    from lumen_etl.cli.commands.keys import revoke_key

    settings = _load_settings(network=network)
    revoke_key(settings, key)


def _external_cause(error: BaseException | None) -> BaseException | None:
    """Returns the database or operating system error that led to this one, or None if there is none."""
    import psycopg
    import psycopg2

    external = OSError, psycopg.OperationalError, psycopg.errors.InsufficientPrivilege, psycopg2.OperationalError
    while error and not isinstance(error, external):
        error = error.__cause__ or error.__context__
    return error


def main() -> None:
    """Runs the command line. Expected failures are printed as one message, with no traceback."""
    tune_process()
    handler = logging.StreamHandler()
    for name in ("lumen_etl", "lumen_api"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False
    try:
        app()
    except LumenError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(NEEDS_A_PERSON if isinstance(error, ChainError) else 1)
    except Exception as error:
        if not (cause := _external_cause(error)):
            raise
        sys.exit(f"error: {' '.join(str(cause).split())}")
