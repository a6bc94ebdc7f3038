"""A reader that filters on a parameter gets the events that it passed before their interface was known."""

import pytest

from lumen_etl.testing import Chain, DevRpc, contract, instance, transaction, upload, write_lake
from tests.api.test_feed import drain
from tests.pipeline.test_interfaces import CODE, HASH, SHOP, A, tick, upgraded

EVENTS = "/v1/tables/events/rows"
OTHER = contract("other")


def rewinds(site):
    query = "select ledger, last_ledger, contract_ids from lumen.rewinds where table_name = 'events.enriched'"
    return [tuple(row.values()) for row in site.query(query)]


class Reader:
    """Keeps the ledger of each row, and obeys rewinds."""

    def __init__(self, api, first, **filters):
        self._api, self._filters, self.ledgers, self.rewound = api, filters, [], 0
        self._place = {"from_ledger": first}

    def read(self):
        while True:
            rows, page = drain(self._api, path=EVENTS, **self._place, **self._filters)
            self.ledgers += [row["ledger"] for row in rows]
            self._place = {"cursor": page["next_cursor"]}
            if not page["rewind"]:
                return self.ledgers
            self.ledgers = [ledger for ledger in self.ledgers if ledger < page["rewind"]["ledger"]]
            self.rewound += 1


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The code is uploaded in ledger 2, and the shop made in 3. It ticks in 4 to 11, and is upgraded in 10."""
    chain = Chain()
    chain.close(*map(upload, CODE.values()))
    chain.close(instance(SHOP, HASH["First"], created=True))
    for ledger in range(4, 12):
        written = [instance(SHOP, HASH["First"])] * (ledger == 9) + [*upgraded("First", "Second")] * (ledger == 10)
        chain.close(transaction(tick(), *written), tick(OTHER))
    return chain, write_lake(chain, tmp_path_factory.mktemp("shop"))


def test_an_interface_that_is_fetched_later(site, shop):
    site.install()
    site.load(shop[1], 4, 8)
    with site.api() as api, DevRpc(shop[0]) as rpc:
        filtered, plain = Reader(api, 4, param={"who": A}), Reader(api, 4, contract_id=SHOP)
        assert (filtered.read(), plain.read()) == ([], [4, 5, 6, 7, 8])
        site.load(shop[1], 9, 11)
        assert filtered.read() == []
        assert site.learn(rpc)
        assert filtered.read() == list(range(4, 12))
        assert (set(plain.read()), plain.rewound) == (set(range(4, 12)), 0)
    assert rewinds(site) == [(4, 11, [SHOP])]


@pytest.mark.parametrize(
    ("loaded", "last", "gained"),
    [
        pytest.param([(3, 8)], (2, 2), (4, 8), id="the code is backfilled"),
        pytest.param([(2, 2), (5, 8)], (9, 9), (5, 8), id="the instance is seen"),
        pytest.param([(2, 4), (7, 8)], (5, 6), (7, 8), id="a hole is closed"),
    ],
)
def test_ledgers_that_tell_the_interface_of_others(site, shop, loaded, last, gained):
    site.install()
    for span in loaded:
        site.load(shop[1], *span)
    with site.api() as api:
        reader = Reader(api, gained[0], param={"who": A})
        assert (reader.read(), rewinds(site)) == ([], [])
        site.load(shop[1], *last)
        assert reader.read() == list(range(gained[0], max(gained[1], last[1]) + 1))
    assert rewinds(site) == [(*gained, [SHOP])]


def test_following_and_redoing_ledgers_rewind_nobody(site, shop):
    site.install()
    for ledger in range(2, 12):
        site.load(shop[1], ledger, ledger)
    site.load(shop[1], 5, 10, force=True)
    with DevRpc(shop[0]) as rpc:
        assert site.learn(rpc)
    assert rewinds(site) == []
