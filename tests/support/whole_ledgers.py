"""A small chain with transactions, calls, trades, balances and lifetimes whose every row is known."""

from stellar_sdk import scval

from lumen_etl.testing import (
    INSTANCE_KEY,
    Chain,
    account,
    balance,
    call,
    contract,
    evict,
    instance,
    lifetime,
    payment,
    trade,
    transaction,
    transfer,
    upgrade,
    upload,
    wasm,
    wasm_hash,
    wasm_lifetime,
    write,
)

ALICE, BOB, CAROL, RELAYER = map(account, ["alice", "bob", "carol", "relayer"])
SHOP, VAULT, OTHER = map(contract, ["shop", "vault", "other"])
USD_ASSET = f"USD:{account('issuer')}"
USD, XLM = map(Chain().network.asset_contract, [USD_ASSET, "native"])

SHOP_CODE = wasm(
    "buy(buyer: Address, tier: Tier) -> Tier", "enum Tier { Low = 0, High = 1 }", "error enum E { Shut = 3 }"
)
NEW_SHOP_CODE = wasm("buy(customer: Address, count: u32) -> u32")
VAULT_CODE = wasm("keep(ids: Vec<u32>)", "error enum Fault { Full = 3 }")
ONE = scval.to_uint32(1)


def deployment():
    """The shop, with its lifetimes. The vault's instance is in no transaction that the shop's filter keeps."""
    return [
        transaction(
            upload(SHOP_CODE),
            instance(SHOP, wasm_hash(SHOP_CODE), created=True),
            lifetime(SHOP, INSTANCE_KEY, 500, created=True),
            wasm_lifetime(wasm_hash(SHOP_CODE), 300, created=True),
        ),
        transaction(upload(VAULT_CODE), instance(VAULT, wasm_hash(VAULT_CODE), created=True)),
    ]


def purchase(error=None, **options):
    """Alice signs for a purchase that the relayer sends. The shop calls the vault, which calls a token."""
    pay = call(USD, "transfer", ALICE, VAULT, 5)
    keep = call(VAULT, "keep", [ONE, ONE], calls=[pay], error=error)
    buy = call(SHOP, "buy", ALICE, ONE, result=ONE, signers=[ALICE], calls=[keep], error=error)
    return transaction(buy, source=RELAYER, fee=300, **options)


def busy_ledger():
    """Alice has ten rows of activity here, of which several share a position."""
    return [
        transaction(payment(ALICE, BOB, 7, USD_ASSET), source=ALICE, fee=100, memo="<b>rent</b>"),
        transaction(trade(ALICE, BOB, "native", 100, USD_ASSET, 25), source=ALICE, fee=100),
        transaction(call(OTHER, "pay"), transfer(OTHER, ALICE, CAROL, 1), source=ALICE, fee=200),
        purchase(),
    ]


def shop_chain():
    """Ledgers 2 to 30."""
    chain = Chain()
    chain.close(*deployment(), balance(CAROL, 9, USD_ASSET), write(USD, ["Balance", VAULT], 4))
    chain.close(purchase(fee_account=BOB), lifetime(SHOP, ["Old"], 8, created=True))
    chain.close(purchase(error=3), lifetime(SHOP, ["Lapsed"], 20, created=True))
    chain.close(transaction(call(USD, "transfer", BOB, ALICE, 5, error=10), source=BOB, fee=100))
    chain.close(balance(CAROL, None, USD_ASSET), lifetime(SHOP, ["Stock"], 400, created=True))
    chain.diagnostics = False
    chain.close(purchase())
    chain.diagnostics = True
    chain.close(*busy_ledger())
    chain.close_empty(1)
    chain.close(evict(SHOP, ["Old"]))
    chain.close_empty(18)
    chain.close(*busy_ledger())
    chain.close_empty(1)
    return chain


def upgrade_shop():
    new = wasm_hash(NEW_SHOP_CODE)
    return transaction(upload(NEW_SHOP_CODE), upgrade(SHOP, wasm_hash(SHOP_CODE), new), instance(SHOP, new))
