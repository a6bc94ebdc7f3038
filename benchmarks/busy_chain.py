"""A simulated chain with a shape that no other benchmark has: many pools, tokens and holders, and one huge call tree.

At scale 100, a ledger has 220 contract calls, ten times as many as the recorded mainnet ledgers have. A factory
deploys 2,000 pools, and ledgers are an hour apart, so that nearly every trade makes a candle of its own.
"""

import random
from pathlib import Path

from stellar_sdk import scval

from lumen_etl.testing import (
    Chain,
    Transaction,
    account,
    call,
    contract,
    event,
    instance,
    lifetime,
    trade,
    transaction,
    transfer,
    write,
    write_archive,
    write_lake,
)
from lumen_etl.testing.economy import ISSUER, USDC, USDC_ASSET
from lumen_plugins.protocols.soroswap import FACTORY

FIRST, LAST = 2, 63  # The last ledger is a checkpoint.
ROUTER, TOKEN, BOT, POOL, RARE_USER = (
    *map(contract, ("router", "token 0")),
    account("bot"),
    contract("pool 0"),
    account("rare"),
)
POOL_CODE = b"\x0a" * 32


def write_busy_chain(folder: Path, scale: int) -> None:
    """Writes the chain as `lake` and `archive` in the folder."""
    rng, chain = random.Random(0), Chain(FIRST, genesis_time=1_700_000_000, interval=3600, archive=True)
    pools = {contract(f"pool {number}"): contract(f"token {number // 2}") for number in range(20 * scale)}
    pairs = list(pools.items())
    chain.close(*(_deployment(*pair) for pair in pairs), _huge_call(10 * scale))
    while chain.latest < LAST:
        users = [account(f"user {rng.randrange(200 * scale)}") for _ in range(scale * 22 // 10)]
        users[::4] = [BOT] * len(users[::4])
        swaps = [_swap(rng, user, *rng.choice([pairs[0], rng.choice(pairs)])) for user in users]
        trades = [_trade(rng, user, scale) for user in users[: len(users) // 2]]
        chain.close(*swaps, *trades)
    write_lake(chain, folder / "lake")
    write_archive(chain, folder / "archive")


def _deployment(pool: str, token: str) -> Transaction:
    storage = {scval.to_uint32(0): token, scval.to_uint32(1): USDC}
    announcement = {"pair": pool, "token_0": token, "token_1": USDC}
    return transaction(
        call(FACTORY, "create_pair", token, USDC),
        instance(pool, POOL_CODE, storage, created=True),
        event(FACTORY, [scval.to_string("SoroswapFactory"), "new_pair"], announcement),
    )


def _huge_call(count: int) -> Transaction:
    inner = [call(TOKEN, "balance", RARE_USER, result=number) for number in range(count)]
    return transaction(call(ROUTER, "survey", calls=inner), source=RARE_USER, fee=100)


def _swap(rng: random.Random, user: str, pool: str, token: str) -> Transaction:
    """Returns a swap through the router. One in ten fails."""
    sold, bought, error = rng.randint(10**4, 10**9), rng.randint(10**4, 10**9), 4 if rng.random() < 0.1 else None
    amounts = {"amount_0_in": 0, "amount_0_out": bought, "amount_1_in": sold, "amount_1_out": 0, "to": user}
    name = scval.to_string("SoroswapPair")
    return transaction(
        call(ROUTER, "swap", user, sold, calls=[call(pool, "swap", user, error=error)], error=error),
        transfer(USDC, user, pool, sold, asset=USDC_ASSET),
        transfer(token, pool, user, bought),
        write(token, ["Balance", user], bought),
        lifetime(token, ["Balance", user], rng.randint(100, 10**6)),
        event(pool, [name, "sync"], {"new_reserve_0": bought, "new_reserve_1": sold}),
        event(pool, [name, "swap"], amounts),
        source=user,
        fee=100,
    )


def _trade(rng: random.Random, user: str, scale: int) -> Transaction:
    asset, amounts = f"A{rng.randrange(10 * scale)}:{ISSUER}", [rng.randint(10**4, 10**7) for _ in range(2)]
    return transaction(trade(user, account("maker"), asset, amounts[0], USDC_ASSET, amounts[1]))
