"""All that a seed decides: the chain, how it is loaded, and what goes wrong."""

import random
from dataclasses import dataclass

from lumen_etl.ranges import Span
from lumen_etl.testing import Chain, event, evict, remove, write
from lumen_etl.testing.economy import POOL, TOKEN, USDC, USERS, XLM, simulated_transactions
from lumen_etl.testing.showcase import DEPLOYED_AT, Showcase

SERVICES = "follow", "backfill", "serve", "dispatch", "consume"
FAULTS = (*(f"kill {name}" for name in SERVICES), *["drop connections"] * 2, "restart", "crash", "full disk")


@dataclass
class Scenario:
    chain: Chain
    followed_from: int
    partition_ledgers: int
    swaps: bool
    """Rows take the path of large writes."""
    backfills: list[list[object]]
    """Each one's options, with {lake} and {rpc} to fill in."""
    faults: list[tuple[float, str]]
    """Each after a pause, in seconds."""

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        chain = _chain(rng)
        followed_from = chain.latest - rng.randint(8, 16)
        cut = rng.randrange(chain.first, followed_from - 1)
        backfills = [_backfill(rng, span) for span in (Span(chain.first, cut), Span(cut + 1, followed_from - 1))]
        anywhere = Span(*sorted(rng.sample(range(chain.first, followed_from), 2)))
        extra = rng.choice([["--force"], ["--contract", rng.choice([XLM, USDC, TOKEN, POOL])]])
        backfills.append(_backfill(rng, anywhere) + extra)
        rng.shuffle(backfills)
        faults = [(rng.uniform(0.1, 1), rng.choice(FAULTS)) for _ in range(rng.randint(6, 10))]
        return cls(chain, followed_from, rng.choice([18, 25, 1000]), rng.random() < 0.5, backfills, faults)


def _backfill(rng, span):
    return ["--from", span.first, "--to", span.last, *rng.choice([("--lake", "{lake}"), ("--rpc", "{rpc}")])]


def _chain(rng):
    chain, contracts = Chain(DEPLOYED_AT), Showcase()
    for ledger in range(DEPLOYED_AT, DEPLOYED_AT + rng.randint(30, 45)):
        key = ["Balance", rng.choice(USERS[:4])]
        storage = rng.choice([write(TOKEN, key, rng.getrandbits(100))] * 3 + [remove(TOKEN, key), evict(TOKEN, key)])
        odd = event(TOKEN, [_value(rng) for _ in range(rng.randrange(4))], _value(rng))
        own = [*simulated_transactions(rng.getrandbits(32)), storage, odd] if rng.random() < 0.85 else []
        chain.close(*contracts.transactions(ledger), *own)
    return chain


def _value(rng, depth=0):
    if depth < 3 and rng.random() < 0.3:
        items = [_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, {f"field{number}": item for number, item in enumerate(items)}])
    return rng.choice([None, True, -rng.getrandbits(126), rng.randbytes(5), "transfer", "a\0'\\\"é", rng.choice(USERS)])
