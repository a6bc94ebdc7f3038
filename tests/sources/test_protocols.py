"""Today's protocol, and what happens when the network moves to a later one."""

import base64
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from stellar_sdk import scval, xdr

from lumen_etl.chain.headers import NEWEST_PROTOCOL
from lumen_etl.errors import ProtocolError
from lumen_etl.store.coverage import headers as stored_chain
from lumen_etl.store.postgres.database import connect
from lumen_etl.testing import Chain, DevRpc, account, contract, event, transfer, write_lake
from lumen_etl.xdr import program, scan
from lumen_etl.xdr.definitions import definitions
from tests.support import oracle

TOKEN = contract("token")
MUXED_CONTRACT = "WCV2XK5LVOV2XK5LVOV2XK5LVOV2XK5LVOV2XK5LVOV2XK5LVOV2WAAAAAAAAABQHGNY4"
every_source = pytest.mark.parametrize("source", ["lake", "ledgers", "events"])


def load(site, chain, source, **options):
    if source == "lake":
        return site.load(write_lake(chain, site.folder / "lake"), 2, chain.latest, **options)
    with DevRpc(chain) as rpc:
        return site.load(None, 2, chain.latest, rpc_url=rpc.url, rpc_method=source, **options)


def chain_of(*protocols):
    chain = Chain(interval=0.4)
    for chain.protocol in protocols:
        chain.close(transfer(TOKEN, account("sender"), account("recipient"), chain.protocol))
    return chain


def notice(site):
    with connect(site.url) as connection:
        return stored_chain.protocol_notice(connection)


@every_source
def test_protocol_30_with_a_muxed_contract_and_several_ledgers_in_a_second(site, source):
    chain = chain_of(28, 29, 30, 30)
    chain.close(event(TOKEN, ["paid"], scval.to_address(MUXED_CONTRACT)))
    load(site, chain, source, partition_ledgers=2)
    rows = site.rows("events")
    assert rows == oracle.of_chain(chain)
    assert rows[-1]["decoded_value"] == MUXED_CONTRACT
    assert len({row["ledger_closed_at"] for row in rows}) == 3
    assert notice(site) is None


@every_source
def test_a_later_protocol_with_known_structures_is_read_with_a_notice(site, source):
    chain = chain_of(NEWEST_PROTOCOL, NEWEST_PROTOCOL + 1)
    load(site, chain, source)
    assert site.rows("events") == oracle.of_chain(chain)
    assert f"protocol {NEWEST_PROTOCOL + 1}" in notice(site)


def test_the_notice_loads_no_heavy_library():
    check = (
        "import sys, lumen_etl.store.coverage.headers; assert not {'numba', 'stellar_sdk', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@every_source
def test_max_protocol_stops_at_the_first_later_ledger(site, source):
    chain = chain_of(27, 27, 27, 28, 28)
    with pytest.raises(ProtocolError, match="ledger 5 is of protocol 28, and MAX_PROTOCOL is 27"):
        load(site, chain, source, max_protocol=27)
    assert site.rows("events") == oracle.of_chain(chain, last=4)


def test_get_events_stops_at_a_value_of_an_unknown_type(site, monkeypatch):
    chain = chain_of(30, 30, 30)
    with DevRpc(chain) as rpc:
        answer = rpc.answer

        def with_a_new_type(method, params):
            result = answer(method, params)
            for item in result.get("events", ()):
                item["value"] = (99).to_bytes(4) if item["ledger"] == 4 else item["value"]
            return result

        monkeypatch.setattr(rpc, "answer", with_a_new_type)
        with pytest.raises(ProtocolError, match=r"ledger 4\b.*upgrade lumen-etl"):
            site.load(None, 2, 4, rpc_url=rpc.url, rpc_method="events")
    assert site.rows("events") == oracle.of_chain(chain, last=3)


def _version_of_meta(meta):
    return meta.to_xdr_bytes()


def _version_of_transaction(meta):
    return meta.v2.tx_processing[0].tx_apply_processing.to_xdr_bytes()


def _version_of_operation(meta):
    return meta.v2.tx_processing[0].tx_apply_processing.v4.operations[0].to_xdr_bytes()


@pytest.mark.parametrize(
    ("union", "part"),
    [
        ("LedgerCloseMeta", _version_of_meta),
        ("TransactionMeta", _version_of_transaction),
        ("ExtensionPoint", _version_of_operation),
    ],
)
def test_a_new_meta_version_is_refused_even_if_the_sdk_can_parse_it(monkeypatch, union, part):
    """A later stellar-sdk is imitated by giving a union one more arm, laid out like its last."""
    known = definitions()[union]
    tag, arm = known.arms[-1]
    later = definitions() | {union: replace(known, arms=(*known.arms, (tag + 1, arm)))}
    monkeypatch.setattr(program, "definitions", lambda: later)
    monkeypatch.setattr(scan, "ledger_program", scan.ledger_program.__wrapped__)
    meta = chain_of(30).meta(2)
    assert len(scan.Scanner().scan_one(meta).records) == 1
    old = part(xdr.LedgerCloseMeta.from_xdr_bytes(meta))
    with pytest.raises(scan.UnknownTagError):
        scan.Scanner().scan_one(meta.replace(old, (tag + 1).to_bytes(4) + old[4:]))


def test_recorded_ledgers_with_both_millisecond_header_types(site, real_data):
    case = json.loads((real_data / "cases/failing/protocol-29-and-30-refused.json").read_text())
    chain = Chain()
    chain.close_empty(len(metas := case["ledger_close_meta"]))
    chain.meta = lambda sequence: base64.b64decode(metas[str(sequence)])
    load(site, chain, "lake")
    assert site.rows("events") == oracle.of_chain(chain)
    assert (len(site.rows("events")), len(site.rows("transfers"))) == (10, 7)
