"""Simulates the demo's contracts: a token that is upgraded, a pool with a price, and an NFT collection.

Beside them there are classic trades, calls that fail, and a relayer that pays some of the fees.
"""

import random
from collections import Counter

from stellar_sdk import scval as sdk
from stellar_sdk import xdr

from lumen_etl.testing.actions import (
    INSTANCE_KEY,
    Effect,
    account,
    contract,
    event,
    instance,
    lifetime,
    mint,
    pool,
    transfer,
    upgrade,
    upload,
    wasm_lifetime,
    write,
)
from lumen_etl.testing.calls import call
from lumen_etl.testing.classic import trade
from lumen_etl.testing.economy import USDC, USDC_ASSET, USERS, XLM
from lumen_etl.testing.rpc_state import ContractError, Function, Returns
from lumen_etl.testing.specs import wasm, wasm_hash
from lumen_etl.testing.transactions import Action, Transaction, transaction

COIN, PAIR, BADGES = (contract(f"simulated {name}") for name in ("coin", "pair", "badges"))
DEPLOYED_AT, UPGRADED_AT = 2, 550
DEPLOYER, RELAYER, CLASSIC_POOL = account("simulated deployer"), account("simulated relayer"), pool("simulated")
LIFETIME = 4096
"""The number of ledgers for which an entry lives after it is created or extended."""
_CALL_FEE = 41_250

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
        live_until = sequence + LIFETIME
        if sequence == DEPLOYED_AT:
            deployments = [
                instance(COIN, wasm_hash(_OLD_COIN), _COIN_STORAGE, created=True),
                instance(BADGES, wasm_hash(_BADGES), _BADGE_STORAGE, created=True),
                self._pair_instance(created=True),
                *(lifetime(deployed, INSTANCE_KEY, live_until, created=True) for deployed in (COIN, BADGES, PAIR)),
            ]
            uploads = _uploads(live_until, _OLD_COIN, _PAIR, _BADGES)
            return [uploads, transaction(*deployments, source=DEPLOYER, fee=_CALL_FEE)]
        if sequence == UPGRADED_AT:
            old, new = wasm_hash(_OLD_COIN), wasm_hash(_NEW_COIN)
            effects = upgrade(COIN, old, new), instance(COIN, new, _COIN_STORAGE)
            upgrading = transaction(call(COIN, "upgrade", new), *effects, source=DEPLOYER, fee=_CALL_FEE)
            return [_uploads(live_until, _NEW_COIN), upgrading]
        calls = [self._pay(user, other, int(rng.lognormvariate(17, 1)), live_until)] if rng.random() < 0.6 else []
        if rng.random() < 0.5:
            swap = self._swap(user, rng.randrange(2), rng.uniform(0.0002, 0.006))
            calls.append([*swap, lifetime(PAIR, INSTANCE_KEY, live_until)])
        if rng.random() < 0.05:
            number = sdk.to_uint32(len(self._owners))
            minted = event(BADGES, ["mint", user], {"token_id": number})
            calls.append([call(BADGES, "mint", user, result=number, signers=[user]), minted])
            self._owners.append(user)
        if rng.random() < 0.1:
            calls.append([call(COIN, "transfer", user, other, self._balances[user] + 1, error=1, signers=[user])])
        relayer = RELAYER if rng.random() < 0.2 else None
        done = [transaction(*actions, source=user, fee=_CALL_FEE, fee_account=relayer) for actions in calls]
        if rng.random() < 0.2:
            maker, sold = rng.choice([other, CLASSIC_POOL]), int(rng.lognormvariate(19, 1))
            bought = sold * self._reserves[1] // self._reserves[0]
            fill = trade(user, maker, "native", sold, USDC_ASSET, bought, offer_id=sequence)
            done.append(transaction(fill, memo=f"order {sequence}"))
        return done

    def _pay(self, sender: str, recipient: str, amount: int, live_until: int) -> list[Action]:
        """Returns the actions of a payment, or of a mint to the sender if their balance is too small."""
        extension = lifetime(COIN, ["Balance", sender], live_until)
        if self._balances[sender] < amount:
            self._balances[sender] += 5 * amount
            minted = mint(COIN, sender, 5 * amount), write(COIN, ["Balance", sender], self._balances[sender])
            return [call(COIN, "mint", sender, 5 * amount, signers=[DEPLOYER]), *minted, extension]
        effects = self._transfer(sender, recipient, amount)
        self._balances.update({sender: -amount, recipient: amount})
        return [call(COIN, "transfer", sender, recipient, amount, signers=[sender]), *effects, extension]

    def _transfer(self, sender: str, recipient: str, amount: int) -> list[Effect]:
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
        legs = [
            call(tokens[sold], "transfer", trader, PAIR, paid),
            call(tokens[bought], "transfer", PAIR, trader, received),
        ]
        return [
            call(PAIR, "swap", trader, tokens[sold], paid, result=received, signers=[trader], calls=legs),
            transfer(tokens[sold], trader, PAIR, paid, asset=assets[sold]),
            transfer(tokens[bought], PAIR, trader, received, asset=assets[bought]),
            event(PAIR, [sdk.to_string("SoroswapPair"), "swap"], {**amounts, "to": trader}),
            self._pair_instance(),
        ]

    def _pair_instance(self, *, created: bool = False) -> xdr.LedgerEntryChange:
        storage = [(sdk.to_uint32(number), item) for number, item in enumerate((XLM, USDC, *self._reserves))]
        return instance(PAIR, wasm_hash(_PAIR), storage, created=created)


def _uploads(live_until: int, *modules: bytes) -> Transaction:
    lifetimes = (wasm_lifetime(wasm_hash(module), live_until, created=True) for module in modules)
    return transaction(*map(upload, modules), *lifetimes, source=DEPLOYER, fee=_CALL_FEE)
