"""Implements `inspect`, which shows a contract's interface: the functions, events and types that its WASM declares."""

import json
from pathlib import Path

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.networks import PUBLIC_RPCS
from lumen_etl.cli.terminal import printable
from lumen_etl.config.settings import Settings
from lumen_etl.contracts import timeline
from lumen_etl.contracts.diff import Entry, signature
from lumen_etl.contracts.spec import Code, Interface
from lumen_etl.contracts.wasm import read_code
from lumen_etl.errors import ConfigError, SourceError
from lumen_etl.sources import rpc_entries
from lumen_etl.sources.rpc import RpcClient


def fetch_interface(settings: Settings, contract: str) -> tuple[str, Interface]:
    """Returns the WASM hash and the interface of `contract`, which is an address or the path of a WASM file."""
    if is_contract(address := contract.strip().upper()):
        code = _fetch_code(settings, address)
    elif Path(contract).is_file():
        code = read_code(Path(contract).read_bytes())
    else:
        raise ConfigError(
            f"{contract!r} is not a contract address (C…, 56 characters, with its checksum) or a WASM file"
        )
    if code.interface is None:
        raise SourceError(f"{contract} has no interface: {code.problem}")
    return code.wasm_hash, code.interface


def _fetch_code(settings: Settings, contract: str) -> Code:
    """Returns the code that the contract runs now, from the configured RPC server or the network's public one."""
    network = settings.chosen_network
    rpc = RpcClient.of(
        settings, settings.rpc_url or PUBLIC_RPCS.get(network.name if network else "", ()), network, patient=False
    )
    if rpc is None:
        raise ConfigError("reading a contract needs an RPC server: give --rpc or --network")
    if (instance := rpc_entries.read_instances(rpc, [contract])[0].get(contract)) is None:
        raise SourceError(f"there is no contract {contract} on {rpc.network()}")
    executable = rpc_entries.executable_in(instance.value)
    if executable == timeline.ASSET:
        raise SourceError(f"{contract} is a Stellar Asset Contract, which has no interface on the chain")
    if timeline.is_reference(executable):
        executable = next((r.value for r in rpc_entries.read_references(rpc, [executable]).values()), timeline.UNKNOWN)
    for module in rpc_entries.read_wasms(rpc, [executable] if executable else []).values():
        return read_code(module)
    raise SourceError(f"the RPC server does not have the code of {contract}")


def show_interface(settings: Settings, contract: str, *, as_json: bool) -> None:
    wasm_hash, interface = fetch_interface(settings, contract)
    if as_json:
        shown = {"wasm_hash": wasm_hash, "has_events": bool(interface.events), "interface": interface.shown()}
        print(json.dumps({"contract_id": contract, **shown}, indent=2))
        return
    print(f"WASM {wasm_hash}")
    groups: dict[str, tuple[Entry, ...]] = {
        "Functions": interface.functions,
        "Events": interface.events,
        "Types": interface.definitions,
    }
    for title, entries in groups.items():
        if entries:
            print(f"\n{title}")
        for entry in entries:
            print(f"  {printable(signature(entry))}")
