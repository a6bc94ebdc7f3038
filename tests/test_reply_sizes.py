"""No request makes a worker build, or keep, more than a bounded number of bytes."""

import pytest
from stellar_sdk import scval

from lumen_etl.testing import Chain, contract, event, instance, write, write_lake

BULKY = contract("bulky")
BLOB = bytes(range(256)) * 200  # As hex, about 100 kB.
ROWS = 120


@pytest.fixture(scope="module")
def bulky(new_site):
    """A contract with large storage entries and events, and a client of its API."""
    site, chain = new_site(), Chain(2)
    chain.close(instance(BULKY, b"\1" * 32, {"blob": scval.to_bytes(BLOB)}))
    for start in range(0, ROWS, 40):
        numbers = range(start, start + 40)
        chain.close(
            *(write(BULKY, ["Blob", number], scval.to_bytes(BLOB)) for number in numbers),
            *(event(BULKY, ["blob", number], scval.to_bytes(BLOB)) for number in numbers),
        )
    site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest)
    with site.api() as api:
        yield site, api


def ask(api, query):
    return api.post("/graphql", json={"query": query}).raise_for_status().json()


def aliased_storage(fields, aliases):
    states = " ".join(f's{n}: contractState(contractId: "{BULKY}") {{ ...F }}' for n in range(fields))
    return f"{{ {states} }} fragment F on StateVersion {{ {' '.join(f'a{n}: storage' for n in range(aliases))} }}"


def test_aliases_cannot_multiply_a_reply_past_the_limit(bulky):
    _, api = bulky
    refused = ask(api, aliased_storage(2, 100))
    assert refused["data"] is None
    assert ["over the limit of 16 MB" in error["message"] for error in refused["errors"]] == [True]
    stored = api.get(f"/contracts/{BULKY}/state").json()["versions"][0]["storage"]
    assert ask(api, aliased_storage(1, 2)) == {"data": {"s0": [{"a0": stored, "a1": stored}]}}


def test_long_aliases_count_towards_the_limit(bulky):
    fields = " ".join(f"{'a' * 50_000}{n}: ledger" for n in range(5))
    refused = ask(bulky[1], f'{{ contractData(contractId: "{BULKY}", limit: 70) {{ {fields} }} }}')
    assert "over the limit of 16 MB" in refused["errors"][0]["message"]


def test_contracts_is_priced_by_how_many_there_are(site):
    ids = sorted(contract(str(number)) for number in range(300))
    site.query(
        """insert into lumen.contracts (contract_id, event_count, first_seen_ledger, last_seen_ledger)
           select unnest(%s::text[]), 1, 2, 2""",
        ids,
    )
    with site.api(graphql_max_complexity=20) as api:
        assert "costs 30, over the limit of 20" in ask(api, "{ contracts { contractId } }")["errors"][0]["message"]
        first = ask(api, "{ contracts(limit: 200) { contractId } }")["data"]["contracts"]
        rest = ask(api, f'{{ contracts(limit: 200, after: "{first[-1]["contractId"]}") {{ contractId }} }}')
    assert sorted(row["contractId"] for row in first + rest["data"]["contracts"]) == ids
