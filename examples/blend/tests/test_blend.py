import pytest
from lumen_etl_blend import (
    ACTIONS,
    BACKSTOP,
    FACTORY,
    blend_actions,
    blend_deployments,
    blend_pools,
    positions,
    volumes,
)

from lumen_etl.testing import account, contract, event, rows_of

POOL, USDC, ALICE = contract("pool"), contract("usdc"), account("alice")


@pytest.mark.parametrize("action", ACTIONS)
def test_an_action(action):
    rows = rows_of(blend_actions, event(POOL, [action, USDC, ALICE], [130, 115]), also=[blend_pools])
    assert rows == [
        {"contract_id": POOL, "action": action, "asset": USDC, "account": ALICE, "amount": 130, "units": 115}
    ]


def test_look_alikes_make_no_row():
    backstop, other = event(BACKSTOP, ["withdraw", POOL, ALICE], [1, 2]), event(POOL, ["supply", USDC], 5)
    assert rows_of(blend_actions, backstop, other, also=[blend_pools]) == []


def test_a_position_and_a_days_volume():
    units = {"supply": 100, "withdraw": 30, "supply_collateral": 50, "withdraw_collateral": 5, "borrow": 9, "repay": 2}
    events = [event(POOL, [action, USDC, ALICE], [2 * count, count]) for action, count in units.items()]
    [position] = rows_of(positions, *events, also=[blend_pools])
    assert (position["supplied"], position["collateral"], position["debt"]) == (70, 45, 7)
    assert [row["volume"] for row in rows_of(volumes, *events, also=[blend_pools])] == [2 * sum(units.values())]


def test_only_the_factory_announces_pools():
    rows = rows_of(blend_deployments, event(FACTORY, ["deploy"], POOL), event(USDC, ["deploy"], USDC))
    assert [row["pool"] for row in rows] == [POOL]
