"""Blend v2 lending, as a Lumen ETL plugin."""

import polars as pl

from lumen_etl.plugin import Address, Amount, Sum, Text, hookimpl, latest, listed_in, rollup, table, topic, value

FACTORY = "CDSYOAVXFY7SM5S64IZPPPYB4GVGGLMQVFREPSQQEZVIWXX5R23G4QSU"
BACKSTOP = "CAQQR5SWBXKIGZKPBZDH3KM5GQ5GUTPKB7JAFCINLZBC5WXPJKRG3IM7"
ACTIONS = ["supply", "withdraw", "supply_collateral", "withdraw_collateral", "borrow", "repay"]


@table(events="deploy", contracts=FACTORY, columns=[Address("pool")])
def blend_deployments(events):
    """One row for each pool that Blend's factory deploys."""
    return events.select("event_id", pool=value().address()).drop_nulls()


blend_pools = latest("blend_pools", of=blend_deployments, key="pool")


@table(
    events=ACTIONS,
    columns=[
        Text("action"),
        Address("asset"),
        Address("account"),
        Amount("amount", "Of the asset."),
        Amount("units", "The bTokens or dTokens that the position gained or lost."),
        listed_in(blend_pools, "verified", "The factory's deployment of this pool is indexed."),
    ],
    indexes=["account"],
)
def blend_actions(events):
    """One row for each supply, withdrawal, loan or repayment in a Blend pool."""
    # The backstop has a `withdraw` of the same shape.
    in_pools = events.filter(pl.col("contract_id") != BACKSTOP, ~topic(3).exists(), ~value().item(2).exists())
    return in_pools.select(
        "event_id",
        action=topic(0).symbol(),
        asset=topic(1).address(),
        account=topic(2).address(),
        amount=value().item(0).i128(),
        units=value().item(1).i128(),
    ).drop_nulls()


def signed(actions):
    is_out = pl.col("action").is_in(["withdraw", "withdraw_collateral", "repay"])
    return actions.with_columns(change=pl.when(is_out).then(0 - pl.col("units")).otherwise("units"))


KEY = ["account", "contract_id", "asset"]
SIDES = {"supplied": ACTIONS[0:2], "collateral": ACTIONS[2:4], "debt": ACTIONS[4:6]}
NET = [Sum(side, "change", where={"action": actions}) for side, actions in SIDES.items()]
positions = rollup("blend_positions", of=blend_actions, by=KEY, prepare=signed, adds=[Amount("change")], measures=NET)
volumes = rollup("blend_volumes", of=blend_actions, by=KEY, every="day", measures=[Sum("volume", "amount")])


@hookimpl
def register_tables():
    return [blend_deployments, blend_pools, blend_actions, positions, volumes]


@hookimpl
def register_routes(routes, query):
    @routes.get("/blend/<address>/totals")
    def totals(address):
        """What an account has supplied, withdrawn, borrowed and repaid in the indexed ledgers."""
        sums = """select contract_id as pool, verified, asset, action, sum(amount) as amount
                  from blend_actions where account = %s group by 1, 2, 3, 4 order by 1, 3, 4"""
        return {"data": query(sums, address)}
