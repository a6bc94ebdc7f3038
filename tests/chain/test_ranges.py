from hypothesis import given
from hypothesis import strategies as st

from lumen_etl.chain.positions import format_id, parse_id
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.store.coverage.records import split_into_scopes

SPANS = st.lists(st.tuples(st.integers(2, 40), st.integers(2, 40)), max_size=5)


def members(spans):
    return {ledger for first, last in spans for ledger in range(first, last + 1)}


@given(SPANS, SPANS)
def test_ranges_behave_as_sets(left, right):
    for operation in ("__or__", "__and__", "__sub__"):
        expected = getattr(members(left), operation)(members(right))
        assert getattr(Ranges(left), operation)(Ranges(right)) == Ranges((n, n) for n in expected)
    assert members(Ranges(left)) == members(left)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 20))
def test_pieces_cover_a_span_and_cross_no_boundary(first, extra, every):
    pieces = list(Span(first, first + extra).split(every))
    assert [n for piece in pieces for n in range(piece.first, piece.last + 1)] == list(range(first, first + extra + 1))
    assert all(piece.first // every == piece.last // every for piece in pieces)


@given(st.dictionaries(st.sampled_from("*AB"), SPANS))
def test_scopes_hold_each_contract_and_ledger_once(held):
    scopes = split_into_scopes({contract: Ranges(spans) for contract, spans in held.items()})
    pairs = [(contract, n) for scope in scopes for contract in scope.contracts or "ABC" for n in members([scope.span])]
    assert sorted(pairs) == sorted((c, n) for c in "ABC" for n in members([*held.get("*", []), *held.get(c, [])]))


def test_ids_are_those_of_stellar_rpc():
    refund = "0270982358721622016-0000000001"
    assert parse_id(refund) == (63092996, 1048575 << 43 | 1)
    assert format_id(*parse_id(refund)) == refund
    assert [parse_id(text) for text in ("", "1-1", "9" * 19 + "-" + "0" * 10, "0" * 19 + "-4294967295")] == [None] * 4
