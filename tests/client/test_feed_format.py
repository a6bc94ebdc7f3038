"""The exact bytes of the feed's pages and frames, which signatures cover and installed clients parse."""

import json

import msgspec

from lumen_api.http.feed_shapes import FeedPage
from lumen_etl.client import LedgerRange, Page, Rewind
from lumen_etl.formats.feed import PageProgress, decode_frame, encode_frame, encode_page, encode_progress

PAGE = Page([{"a": 1}], "c", True, 4, 9, LedgerRange(5, 6), [LedgerRange(2, 3)], Rewind(1, 2, False), {}, "stale")
PROGRESS = (
    b'"next_cursor":"c","has_more":true,"scanned_ledger":4,"tip_ledger":9,"hole":{"from_ledger":5,"to_ledger":6},'
    b'"hole_reason":"stale","skipped":[{"from_ledger":2,"to_ledger":3}],"rewind":{"ledger":1,"depth":2,"reset":false}'
)


def test_a_page_and_a_progress_frame_have_these_bytes():
    assert encode_page(PAGE) == b'{"rows":[{"a":1}],' + PROGRESS + b',"types":{}}'
    assert encode_progress(PAGE) == b"{" + PROGRESS + b"}"


def test_every_field_of_a_page_is_sent_documented_and_decoded():
    sent = encode_page(PAGE)
    assert list(json.loads(sent)) == FeedPage.model_json_schema()["required"]
    assert set(json.loads(sent)) == set(Page.__struct_fields__)
    assert msgspec.json.decode(sent, type=Page) == PAGE
    assert msgspec.json.decode(sent, type=PageProgress).skipped == [LedgerRange(2, 3)]


def test_a_page_without_a_reason_for_its_hole_is_decoded():
    sent = encode_page(PAGE).replace(b'"hole_reason":"stale",', b"")
    assert [msgspec.json.decode(sent, type=kind).hole_reason for kind in (Page, PageProgress)] == [None, None]


def test_a_frame_keeps_text_that_unicode_counts_as_a_line_break():
    frame = encode_frame('"a\u2028b: c"'.encode(), event="row", id="7", signature=None)
    assert frame == 'event: row\nid: 7\ndata: "a\u2028b: c"\n\n'.encode()
    assert decode_frame(frame.rstrip(b"\n")) == {"event": "row", "id": "7", "data": '"a\u2028b: c"'}
