"""Simulates the demo's contracts: a token that is upgraded, a pool with a price, and an NFT collection."""

import random
from collections import Counter

from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_etl.testing.actions import (
    Action,
    Transaction,
    contract,
    event,
    instance,
    mint,
    transaction,
    transfer,
    upgrade,
    upload,
    write,
)
from lumen_etl.testing.economy import USDC, USDC_ASSET, USERS, XLM
from lumen_etl.testing.rpc_state import ContractError, Function, Returns
from lumen_etl.testing.specs import wasm, wasm_hash

COIN, PAIR, BADGES = (contract(f"simulated {name}") for name in ("coin", "pair", "badges"))
DEPLOYED_AT, UPGRADED_AT = 2, 550

_TOKEN_SPEC = (
    "balance(id: Address) -> i128",
    "transfer(from: Address, to: Address, amount: i128)",
    "error enum Fault { InsufficientBalance = 1 }",
    "Transfer(from: Address @topic, to: Address @topic, amount: i128 @data) [single] topics (transfer)",
    "Mint(to: Address @topic, amount: i128 @data) [single] topics (mint)",
)
_OLD_COIN = wasm(*_TOKEN_SPEC, "supply() -> i128")
_NEW_COIN = wasm(*_TOKEN_SPEC, "struct Supply { holders: u32, total: i128 }", "supply() -> Supply", "decimals() -> u32")
_PAIR = wasm("get_reserves() -> (i128, i128)")
_BADGES = wasm(
    "owner_of(token_id: u32) -> Address", "Mint(to: Address @topic, token_id: u32 @data) [map] topics (mint)"
)
_COIN_STORAGE = {"METADATA": {"decimal": sdk.to_uint32(6), "name": "Simulated coin", "symbol": sdk.to_string("SIM")}}
_BADGE_STORAGE = [(["Metadata"], {"name": "Simulated badges", "symbol": sdk.to_string("BADGE")})]


class Showcase:
    """Keeps the contracts' state. Call `transactions` for each ledger in turn; the results are the same every time."""

    def __init__(self) -> None:
        self._balances: Counter[str] = Counter()
        self._reserves = [4 * 10**12, 10**12]
        self._owners: list[str] = []

    @property
    def functions(self) -> dict[tuple[str, str], Function]:
        """The contracts' functions, for `DevRpc.functions`."""
        return {
            (COIN, "balance"): lambda holder: self._balances[sdk.from_address(holder).address],
            (COIN, "decimals"): lambda: sdk.to_uint32(6),
            (COIN, "supply"): lambda: {"holders": sdk.to_uint32(len(+self._balances)), "total": self._balances.total()},
            (COIN, "transfer"): self._simulate_transfer,
            (PAIR, "get_reserves"): lambda: self._reserves,
            (BADGES, "owner_of"): lambda number: self._owner_of(sdk.from_uint32(number)),
        }

    def transactions(self, sequence: int) -> list[Transaction]:
        rng = random.Random(-sequence)
        user, other = rng.sample(USERS, 2)
        if sequence == DEPLOYED_AT:
            deployments = [
                instance(COIN, wasm_hash(_OLD_COIN), _COIN_STORAGE, created=True),
                instance(BADGES, wasm_hash(_BADGES), _BADGE_STORAGE, created=True),
                self._pair_instance(created=True),
            ]
            return [transaction(*map(upload, (_OLD_COIN, _PAIR, _BADGES))), transaction(*deployments)]
        if sequence == UPGRADED_AT:
            change = upgrade(COIN, wasm_hash(_OLD_COIN), wasm_hash(_NEW_COIN))
            return [
                transaction(upload(_NEW_COIN)),
                transaction(change, instance(COIN, wasm_hash(_NEW_COIN), _COIN_STORAGE)),
            ]
        done = [self._pay(user, other, int(rng.lognormvariate(17, 1)))] if rng.random() < 0.6 else []
        if rng.random() < 0.5:
            done.append(self._swap(user, rng.randrange(2), rng.uniform(0.0002, 0.006)))
        if rng.random() < 0.05:
            done.append([event(BADGES, ["mint", user], {"token_id": sdk.to_uint32(len(self._owners))})])
            self._owners.append(user)
        return [transaction(*actions) for actions in done]

    def _pay(self, sender: str, recipient: str, amount: int) -> list[Action]:
        """Returns the actions of a payment, or of a mint to the sender if their balance is too small."""
        if self._balances[sender] < amount:
            self._balances[sender] += 5 * amount
            return [mint(COIN, sender, 5 * amount), write(COIN, ["Balance", sender], self._balances[sender])]
        effects = self._transfer(sender, recipient, amount)
        self._balances.update({sender: -amount, recipient: amount})
        return effects

    def _transfer(self, sender: str, recipient: str, amount: int) -> list[Action]:
        if not 0 <= amount <= self._balances[sender]:
            raise ContractError(1)
        gains = Counter({sender: -amount})
        gains.update({recipient: amount})
        writes = [write(COIN, ["Balance", holder], self._balances[holder] + gain) for holder, gain in gains.items()]
        return [transfer(COIN, sender, recipient, amount), *writes]

    def _simulate_transfer(self, sender: xdr.SCVal, recipient: xdr.SCVal, amount: xdr.SCVal) -> Returns:
        parties = (sdk.from_address(party).address for party in (sender, recipient))
        return Returns(None, self._transfer(next(parties), next(parties), sdk.from_int128(amount)))

    def _owner_of(self, number: int) -> str:
        if number >= len(self._owners):
            raise ContractError(200)
        return self._owners[number]

    def _swap(self, trader: str, sold: int, share: float) -> list[Action]:
        """Returns the actions of a swap that sells `share` of the pool's reserve of token number `sold`."""
        reserves, bought = self._reserves, 1 - sold
        paid = int(reserves[sold] * share)
        received = reserves[bought] * paid * 997 // (reserves[sold] * 1000 + paid * 997)
        reserves[sold], reserves[bought] = reserves[sold] + paid, reserves[bought] - received
        amounts = {f"amount_{side}_{way}": 0 for side in "01" for way in ("in", "out")}
        amounts |= {f"amount_{sold}_in": paid, f"amount_{bought}_out": received}
        tokens, assets = (XLM, USDC), ("native", USDC_ASSET)
        return [
            transfer(tokens[sold], trader, PAIR, paid, asset=assets[sold]),
            transfer(tokens[bought], PAIR, trader, received, asset=assets[bought]),
            event(PAIR, [sdk.to_string("SoroswapPair"), "swap"], {**amounts, "to": trader}),
            self._pair_instance(),
        ]

    def _pair_instance(self, *, created: bool = False) -> xdr.LedgerEntryChange:
        storage = [(sdk.to_uint32(number), item) for number, item in enumerate((XLM, USDC, *self._reserves))]
        return instance(PAIR, wasm_hash(_PAIR), storage, created=created)
