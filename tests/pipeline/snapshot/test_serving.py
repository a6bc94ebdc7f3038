"""What the API says of a database with a snapshot is what it says with the whole history, or is marked unknown."""

import pytest

from tests.support.snapshots import LAST, TOKENS, take_snapshot

GOLD = TOKENS[0]
LISTS = {
    f"/tokens/{GOLD}/balances": ("data", ("holder", "amount", "archived")),
    f"/contracts/{GOLD}/data": ("keys", ("ledger_key_hash", "value", "archived")),
}


def listed(api, path, **params):
    """Returns a list's values, and whether it is complete. A list that is refused has none."""
    response, (name, fields) = api.get(path, params={"limit": 100, **params}), LISTS[path]
    assert response.status_code in (200, 404, 409), response.text
    values = {tuple(map(row.get, fields)) for row in response.json().get(name, ())}
    return values, response.status_code == 404 or response.headers.get("X-Lumen-Complete") == "true"


def test_lists_as_of_any_ledger_are_right_or_incomplete(world):
    given = world()
    site = given.empty_site()
    site.load(given.lake, 2, 30)
    take_snapshot(site, given.archive, 63)
    site.load(given.lake, 64, 90)
    site.load(given.lake, 120, LAST)
    with site.api() as api, given.whole.api() as oracle:
        for path in LISTS:
            assert not listed(api, path)[1]
            for ledger in (10, 30, 45, 63, 64, 75, 90, 125, LAST):
                values, is_complete = listed(api, path, ledger=ledger)
                expected = listed(oracle, path, ledger=ledger)[0]
                assert values <= expected, (path, ledger)
                assert is_complete == (63 <= ledger <= 90), (path, ledger)
                assert values == expected or not is_complete, (path, ledger)


def test_an_incomplete_list_names_the_command_until_it_has_run(world):
    given = world()
    site = given.empty_site()
    site.load(given.lake, 128, LAST)
    pages = f"/explorer/contracts/{GOLD}/state", f"/contracts/{GOLD}/data/{'0' * 64}"
    with site.api() as api, given.whole.api() as oracle:
        for path in (*LISTS, "/tables/scores"):
            reply = api.get(path)
            assert "lumen-etl snapshot" in reply.headers.get("X-Lumen-Hint", reply.text), path
        assert all("lumen-etl snapshot" in api.get(page).text for page in pages)
        reply = api.post("/graphql", json={"query": "{ balances { complete hint } }"}).json()
        assert "lumen-etl snapshot" in reply["data"]["balances"]["hint"]
        take_snapshot(site, given.archive)
        for path in LISTS:
            assert listed(api, path) == (listed(oracle, path)[0], True)
        headers = api.get("/tables/scores").headers
        assert (headers["X-Lumen-Complete"], headers.get("X-Lumen-Hint")) == ("true", None)
        assert not any("lumen-etl snapshot" in api.get(page).text for page in pages)


def test_an_archived_entry_is_served_with_its_last_value(world):
    given = world()
    site = given.empty_site()
    take_snapshot(site, given.archive)
    archived = site.query("select contract_id, key_hash from contract_data_latest where change_type = 'evicted'")
    assert archived
    with site.api() as api, given.whole.api() as oracle:
        for row in archived:
            path = f"/contracts/{row['contract_id']}/data/{row['key_hash']}"
            found, expected = (
                [(version["value"], version.get("archived")) for version in reply.json()["versions"]]
                for reply in (api.get(path, params={"limit": 2}), oracle.get(path, params={"limit": 2, "ledger": 127}))
            )
            assert found == expected
            assert found[0] == (None, True)


@pytest.mark.parametrize("contracts", [(), [GOLD]])
def test_lifetimes_have_their_status_from_the_checkpoint_on(world, contracts):
    def statuses(api):
        page = api.get(f"/contracts/{GOLD}/lifetimes", params={"limit": 100}).json()
        return page["as_of_ledger"], {row["ledger_key_hash"]: row["status"] for row in page["data"]}

    given = world()
    site, history = given.empty_site(), given.empty_site()
    take_snapshot(site, given.archive, 63, contracts)
    history.load(given.lake, 2, 63)
    with site.api() as api, history.api() as oracle:
        assert {"archived", "live"} <= set(statuses(oracle)[1].values())
        assert statuses(api) == statuses(oracle)
        for each in (site, history):
            each.load(given.lake, 64, 66)
        assert statuses(api) == statuses(oracle)
        site.load(given.lake, 70, 70)
        assert set(statuses(api)[1].values()) <= {"live", "unknown"}
