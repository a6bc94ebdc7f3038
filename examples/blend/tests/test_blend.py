import pytest
from lumen_etl_blend import ACTIONS, BACKSTOP, FACTORY, blend_actions, blend_deployments, blend_pools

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


def test_only_the_factory_announces_pools():
    rows = rows_of(blend_deployments, event(FACTORY, ["deploy"], POOL), event(USDC, ["deploy"], USDC))
    assert [row["pool"] for row in rows] == [POOL]
