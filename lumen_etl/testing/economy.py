"""Simulates everyday activity: payments, a token and a pool. A ledger's actions depend only on its sequence."""

import random

from stellar_sdk import scval as sdk

from lumen_etl.testing.actions import (
    account,
    contract,
    event,
    mint,
    transfer,
    write,
)
from lumen_etl.testing.calls import call
from lumen_etl.testing.classic import payment
from lumen_etl.testing.transactions import SIMULATED, Action, Transaction, transaction

ISSUER = account("simulated issuer")
USDC_ASSET = f"USDC:{ISSUER}"
XLM, USDC = (str(SIMULATED.asset_contract(asset)) for asset in ("native", USDC_ASSET))
TOKEN, POOL = contract("simulated token"), contract("simulated pool")
USERS = [account(f"simulated user {number}") for number in range(24)]


def simulated_transactions(sequence: int) -> list[Transaction]:
    rng = random.Random(sequence)
    transactions = []
    for _ in range(rng.randint(1, 4)):
        user, other = rng.sample(USERS, 2)
        transactions.append(transaction(*_actions(rng, user, other), source=user, fee=100, failed=rng.random() < 0.1))
    return transactions


def _actions(rng: random.Random, user: str, other: str) -> list[Action]:
    """Returns the actions of one random transaction: a mint, a burn, a swap or a payment."""
    amount = int(rng.lognormvariate(19, 1.5))
    match rng.randrange(8):
        case 0:
            effects = mint(TOKEN, user, amount), write(TOKEN, ["LastMint", user], amount)
            return [call(TOKEN, "mint", user, amount, signers=[user]), *effects]
        case 1:
            return [payment(user, ISSUER, amount, USDC_ASSET)]
        case 2:
            bought = amount * rng.randint(220, 240) // 1000
            swap = {"amount_0_in": amount, "amount_0_out": 0, "amount_1_in": 0, "amount_1_out": bought, "to": user}
            legs = [call(XLM, "transfer", user, POOL, amount), call(USDC, "transfer", POOL, user, bought)]
            return [
                call(POOL, "swap", user, amount, result=bought, signers=[user], calls=legs),
                transfer(XLM, user, POOL, amount, asset="native"),
                transfer(USDC, POOL, user, bought, asset=USDC_ASSET),
                event(POOL, [sdk.to_string("SoroswapPair"), "swap"], swap),
            ]
        case 3 | 4:
            return [payment(user, other, amount)]
    return [payment(user, other, amount, USDC_ASSET)]
