"""Extracts of the recorded mainnet ledgers, against the lake and RPC."""

import random

import polars as pl
import pytest

from lumen_etl.chain.ranges import Span
from lumen_etl.pipeline.export import row_groups
from lumen_etl.testing import DevRpc, LakeReplay, write_lake
from tests.real_data.test_real_data import FIRST, LAST, recorded_sample
from tests.support.extracts import assert_same_inputs, contracts_in, extract, stored


@pytest.fixture(scope="module")
def lake(real_data, tmp_path_factory):
    return write_lake(recorded_sample(real_data), tmp_path_factory.mktemp("lake"))


@pytest.fixture(scope="module")
def folder(lake, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_groups, "_HOMES_PER_GROUP", 1)
        patch.setattr(row_groups, "MIN_GROUP_ROWS", 64)
        return extract(lake, tmp_path_factory.mktemp("extract"), FIRST, LAST)


def called(folder):
    return pl.read_parquet(folder / "calls")["contract_id"].unique().sort().to_list()


def test_each_filter_gives_what_the_lake_gives(lake, folder):
    rng, everyone = random.Random(1), contracts_in(folder)
    busiest = pl.read_parquet(folder / "events")["contract_id"].mode()[0]
    singles = [busiest, *rng.sample(called(folder), 8), *rng.sample(everyone, 4)]
    # Without the native asset, which every transaction touches, a missed touch of any other contract shows.
    shares = [[one for one in everyone[start::6] if one != busiest] for start in range(6)]
    for chosen in ([], *([one] for one in singles), *shares):
        assert_same_inputs(lake, folder, Span(FIRST, LAST), chosen)


@pytest.mark.parametrize("is_filtered", [False, True])
def test_lake_rpc_and_extract_give_the_same_tables(new_site, lake, folder, is_filtered):
    contracts = called(folder)[::3] if is_filtered else []
    from_lake, from_rpc, from_extract = new_site(), new_site(), new_site()
    from_lake.load(lake, FIRST, LAST, contracts=contracts)
    from_extract.load(None, FIRST, LAST, contracts=contracts, extract_url=str(folder))
    with DevRpc(LakeReplay(lake, closed=LAST - FIRST + 1)) as rpc:
        from_rpc.load(None, FIRST, LAST, contracts=contracts, rpc_url=rpc.url, rpc_method="ledgers")
    assert stored(from_extract) == stored(from_lake) == stored(from_rpc)


@pytest.mark.parametrize("is_filtered", [False, True])
def test_chosen_tables_are_the_same_from_every_source_as_with_their_inputs(new_site, lake, folder, is_filtered):
    contracts = called(folder)[::2] if is_filtered else []
    names = ["swaps", "transfers", "balances", "lifetimes", "trades", "tokens"]
    whole, from_lake, from_rpc, from_extract = new_site(), new_site(), new_site(), new_site()
    whole.load(lake, FIRST, LAST, contracts=contracts)
    from_lake.load_only(names, lake, FIRST, LAST, contracts=contracts)
    from_extract.load_only(names, None, FIRST, LAST, contracts=contracts, extract_url=str(folder))
    with DevRpc(LakeReplay(lake, closed=LAST - FIRST + 1)) as rpc:
        from_rpc.load_only(names, None, FIRST, LAST, contracts=contracts, rpc_url=rpc.url)
    for name in names:
        expected = sorted(whole.rows(name), key=repr)
        assert expected or is_filtered
        for site in (from_lake, from_rpc, from_extract):
            assert sorted(site.rows(name), key=repr) == expected
    assert not from_lake.rows("events") + from_rpc.rows("calls") + from_extract.rows("contract_data")


def test_the_sizes(real_data, lake, tmp_path):
    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    extract(lake, tmp_path, FIRST, LAST)
    assert size(tmp_path) < sum(path.stat().st_size for path in real_data.glob("ledgers/pubnet/630929*.xdr.zst")) / 2
    events = len(pl.read_parquet(tmp_path / "events"))
    assert (size(tmp_path / "events") + size(tmp_path / "storage_changes")) / events < 45
