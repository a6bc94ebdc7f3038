"""All that a seed decides: the chain, how it is loaded, and what goes wrong."""

import random
from dataclasses import dataclass, field

from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.testing import (
    Chain,
    call,
    contract,
    event,
    evict,
    lifetime,
    remove,
    trade,
    transaction,
    upgrade,
    wasm_lifetime,
    write,
)
from lumen_etl.testing.economy import POOL, TOKEN, USDC, USDC_ASSET, USERS, XLM, simulated_transactions
from lumen_etl.testing.showcase import DEPLOYED_AT, Showcase
from tests.support.selectors import ADOPTER, FACTORY, OTHER_CODE, POOL_CODE, deployment, swap

SERVICES = "follow", "operator", "serve", "dispatch", "consume"
FAULTS = (*(f"kill {name}" for name in SERVICES), *["drop connections"] * 2, "restart", "crash", "full disk")
HOLES = None, "stays", "filled", "skipped, then filled"
_POOLS = {ledger: contract(f"pool {ledger}") for ledger in range(DEPLOYED_AT + 1, DEPLOYED_AT + 45, 5)}
_SELECTION = {"contract_ids": f"{TOKEN},{USDC}", "factory_ids": FACTORY, "wasm_hashes": OTHER_CODE.hex()}
SELECTED = TOKEN, USDC, FACTORY, ADOPTER, *_POOLS.values()
"""The contracts that the selection stands for, which the clean run names one by one."""


@dataclass
class Phase:
    """The follower is restarted for each, and the next begins once the readers have caught up."""

    last_ledger: int
    follower: dict[str, object]
    """Its settings."""
    commands: list[list[object]]
    """What the operator runs, in order, with {lake} and {rpc} to fill in."""
    faults: list[tuple[float, str]] = field(default_factory=list)
    """Each after a pause, in seconds."""


@dataclass
class Scenario:
    chain: Chain
    followed_from: int
    partition_ledgers: int
    swaps: bool
    """Rows take the path of large writes."""
    rpc_version: int
    hole: str | None
    """What becomes of a range between the backfills that nobody asks for at first."""
    widens: bool
    """Only one contract is indexed at first."""
    retention: int
    """With retention, the follower comes back after more ledgers than it keeps."""
    phases: tuple[Phase, Phase]
    indexed: Ranges
    """The ledgers that are asked for in the end."""
    extracted: Ranges
    """The ledgers that the extract has at first."""
    selection: dict[str, str]
    """The settings that choose contracts for every command. With none, every contract is indexed in the end."""

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        selects = seed % 8 in (2, 4, 7)
        chain = _chain(rng, selects=selects)
        hole, widens, retention = HOLES[seed % 4], rng.random() < 0.35, rng.choice([0, 0, rng.randint(4, 8)])
        widens, retention = (False, 0) if selects else (widens, retention)
        followed_from = chain.latest - rng.randint(14, 18)
        halfway = followed_from + (2 if retention else 7)
        start, end = sorted(rng.sample(range(chain.first + 1, followed_from - 1), 2))
        middle = Span(start, end) if hole else Span(start, start - 1)
        sides = Span(chain.first, middle.first - 1), Span(middle.last + 1, followed_from - 1)
        indexed = Ranges([(chain.first, chain.latest)]) - Ranges([middle] if hole == "stays" else [])

        only = ["--contract", TOKEN] if widens else []
        early = [_backfill(rng, span) + only for span in sides]
        redone = Span(*sorted(rng.choices(range((side := rng.choice(sides)).first, side.last + 1), k=2)))
        one_contract = ["--contract", rng.choice([XLM, USDC, TOKEN, POOL])]
        early.append(
            _backfill(rng, redone)
            + (["--force", *only] if retention or rng.random() < 0.5 or selects else one_contract)
        )
        early[-1] += _chosen_tables(seed)
        rng.shuffle(early)
        late = [_backfill(rng, middle)] if hole and hole != "stays" else []
        skip = ["skip", "--from", middle.first, "--to", middle.last]
        early += [skip] * (hole == "skipped, then filled")
        late += [skip] * (hole == "stays")
        if widens:
            late += [_backfill(rng, span) for span in indexed & Ranges([(chain.first, halfway)])]
        rng.shuffle(late)

        kept = {"retention_ledgers": retention}
        narrow = {"contract_ids": TOKEN, "rpc_method": rng.choice(["events", "ledgers"])} if widens else {}
        phases = Phase(halfway, kept | narrow, early), Phase(chain.latest, kept, late)
        for phase in phases:
            phase.faults = [(rng.uniform(0.1, 1), rng.choice(FAULTS)) for _ in range(rng.randint(3, 5))]
        options = rng.choice([18, 25, 1000]), rng.random() < 0.5, rng.choice([23, 30, 30])
        extracted = _use_an_extract(rng, Span(chain.first, halfway), phases)
        selection = _SELECTION if selects else {}
        return cls(chain, followed_from, *options, hole, widens, retention, phases, indexed, extracted, selection)

    def __str__(self):
        traits = {f"hole {self.hole}": self.hole, "widening": self.widens, "retention": self.retention}
        traits["selectors"] = self.selection
        return ", ".join([f"RPC {self.rpc_version}", *(name for name, has in traits.items() if has)])


def _use_an_extract(rng, span, phases):
    """Gives some commands an extract with a hole, which the operator later fills, and returns its ledgers."""
    for phase in phases:
        for command in phase.commands:
            command += ["--extract", "extract"] * (command[0] == "backfill" and rng.random() < 0.6)
        if rng.random() < 0.5:
            phase.follower = phase.follower | {"extract_url": "extract"}
    commands = rng.choice(phases).commands
    commands.insert(
        rng.randint(0, len(commands)), ["extract", "--rpc", "{rpc}", "--out", "extract", "--to", span.last - 7]
    )
    return Ranges([span]) - Ranges([sorted(rng.sample(range(span.first + 1, span.last), 2))])


def _chosen_tables(seed):
    """Returns options with which a backfill stores only some tables, before or after others store them all."""
    rng = random.Random(f"tables {seed}")
    names = rng.sample(["events", "storage_changes", "trades", "transfers", "swaps", "balances", "lifetimes"], 3)
    return [word for name in names for word in ("--table", name)] if seed % 3 else []


def _backfill(rng, span):
    source = rng.choice([("--lake", "{lake}"), ("--rpc", "{rpc}")])
    return ["backfill", "--from", span.first, "--to", span.last, *source]


def _chain(rng, *, selects):
    chain, contracts = Chain(DEPLOYED_AT), Showcase()
    for ledger in range(DEPLOYED_AT, DEPLOYED_AT + rng.randint(30, 45)):
        # Several changes in one operation, which each node lists in its own order.
        storage = transaction(*(_change(rng, ["Balance", user]) for user in rng.sample(USERS[:8], rng.randint(1, 3))))
        odd = event(TOKEN, [_value(rng) for _ in range(rng.randrange(4))], _value(rng))
        evicted = [evict(TOKEN, ["Balance", rng.choice(USERS[:8])])] * (rng.random() < 0.2)
        own = [*simulated_transactions(rng.getrandbits(32)), storage, odd, *_details(rng, ledger), *evicted]
        own = own if rng.random() < 0.85 else []
        chain.close(*contracts.transactions(ledger), *own, *(_selected(ledger) if selects else ()))
    return chain


def _selected(ledger):
    """A factory's deployments, its pools' swaps, and a contract that is upgraded to the chosen code."""
    deployed = [deployment(_POOLS[ledger])] if ledger in _POOLS else []
    swaps = [swap(pool, ledger) for since, pool in _POOLS.items() if since <= ledger and (ledger + since) % 3 == 0]
    upgraded = [upgrade(ADOPTER, POOL_CODE, OTHER_CODE)] * (ledger == DEPLOYED_AT + 22)
    return [*deployed, *swaps, *upgraded, event(ADOPTER, ["tick"])]


def _details(rng, ledger):
    """A trade, and a call that may fail, whose rows belong to several contracts' filters or to none."""
    taker, maker = rng.sample(USERS[:8], 2)
    error = rng.choice([None, None, 4])
    invocation = call(POOL, "deposit", ledger, calls=[call(TOKEN, "burn", taker, error=error)], error=error)
    extended = (
        lifetime(TOKEN, ["Balance", taker], ledger + 100),
        wasm_lifetime(bytes([rng.randrange(3)]) * 32, ledger + 50),
    )
    return [
        transaction(trade(taker, maker, "native", rng.randint(1, 999), USDC_ASSET, rng.randint(1, 999))),
        transaction(invocation, *extended, source=taker, fee=100),
    ]


def _change(rng, key):
    return write(TOKEN, key, rng.getrandbits(100)) if rng.random() < 0.8 else remove(TOKEN, key)


def _value(rng, depth=0):
    if depth < 3 and rng.random() < 0.3:
        items = [_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, {f"field{number}": item for number, item in enumerate(items)}])
    return rng.choice([None, True, -rng.getrandbits(126), rng.randbytes(5), "transfer", "a\0'\\\"é", rng.choice(USERS)])
