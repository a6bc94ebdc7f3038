"""Names the selectors, which choose contracts by a rule instead of by address.

`factory:ADDRESS` is that contract and each one that it deploys. `wasm:HASH` is each contract that runs that code, and
`wasm:any` is every WASM contract. A *selection* is a set of contract addresses and selectors, and an empty selection
means every contract.
"""

import re
from collections.abc import Iterable

FACTORY, WASM = "factory:", "wasm:"
ANY_WASM = WASM + "any"


def selection_of(contracts: Iterable[str], factories: Iterable[str], wasm_hashes: Iterable[str]) -> frozenset[str]:
    """Returns the selection that the values of `--contract`, `--factory` and `--wasm` make together."""
    return frozenset([*contracts, *(FACTORY + one for one in factories), *(WASM + one for one in wasm_hashes)])


def is_wasm_choice(text: str) -> bool:
    """Returns whether the text is `any`, or a WASM hash in lower case."""
    return bool(re.fullmatch(r"any|[0-9a-f]{64}", text))


def is_selector(name: str) -> bool:
    return name.startswith((FACTORY, WASM))


def option_for(name: str) -> str:
    """Returns the command-line option that asks for a selector or a contract, such as `--wasm any`."""
    return "--" + name.replace(":", " ") if is_selector(name) else f"--contract {name}"
