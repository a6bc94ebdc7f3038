"""A damaged ledger gives either rows or an XdrError, when its details are read too."""

import random
from collections import Counter

from lumen_etl.errors import XdrError
from lumen_etl.testing.economy import USDC, XLM
from lumen_etl.testing.showcase import COIN
from lumen_etl.xdr.scan import Scanner
from tests.support import details_oracle, oracle
from tests.support.details import rows_of_ledgers
from tests.xdr.test_decoding import mutations
from tests.xdr.test_details import TOKEN, demo_chain, every_kind, metas_of


def with_moved_words(meta, rng):
    """Returns a ledger in which a run of words is overwritten from elsewhere, repeated or cut out."""
    size = 4 * rng.choice([1, 2, 3, 8, 9, 10, 11, 20, 40])
    at, origin = (4 * rng.randrange((len(meta) - size) // 4) for _ in range(2))
    removed, added = rng.choice([(size, size), (size, size), (0, size), (size, 0)])
    return meta[:at] + meta[origin : origin + added] + meta[at + removed :]


def with_a_small_change(meta, rng):
    """Returns a ledger in which one word that could be a tag or a count has another small value."""
    while int.from_bytes(meta[(at := 4 * rng.randrange(len(meta) // 4)) : at + 4]) > 30:
        pass
    return meta[:at] + rng.randint(-3, 24).to_bytes(4, signed=True) + meta[at + 4 :]


def hashes_of(meta, network):
    return [
        details_oracle.envelope_hash(one, network.passphrase) for one in details_oracle.envelopes(oracle.body(meta))
    ]


def with_true_hashes(damaged, hashes, network):
    """Makes the results name the damaged envelopes, if they parse, so that the scanner goes on to read them."""
    try:
        changed = hashes_of(damaged, network)
    except (ValueError, EOFError, AssertionError, MemoryError, OverflowError):
        return damaged
    for old, new in zip(hashes, changed, strict=False):
        damaged = damaged.replace(old, new)
    return damaged


def survive(metas, network, filters, count, seed=1):
    """Checks that each damaged ledger is refused or else becomes frames with valid JSON, and counts the outcomes."""
    scanners, rng, outcomes = [Scanner(contracts, network) for contracts in filters], random.Random(seed), Counter()
    for meta in metas:
        hashes, accepted = hashes_of(meta, network) if len(meta) < 20_000 else None, []
        others = (damage(meta, rng) for damage in (with_moved_words, with_a_small_change) for _ in range(count))
        for damaged in (*mutations(meta, rng, count), *others):
            scanner = rng.choice(scanners)
            try:
                try:
                    accepted.append(scanner.scan_one(damaged))
                except XdrError as error:
                    if not hashes or "matches no result" not in str(error):
                        raise
                    accepted.append(scanner.scan_one(with_true_hashes(damaged, hashes, network)))
                    outcomes["rows of a damaged envelope"] += 1
            except XdrError as error:
                outcomes[str(error)[:12]] += 1
        if accepted:
            outcomes["rows"] += sum(map(len, rows_of_ledgers(accepted).values()))
    assert outcomes["rows"]
    assert len(outcomes) >= 4, outcomes
    return outcomes


def test_damaged_ledgers_give_rows_or_a_clean_error():
    chain = every_kind()
    assert survive(metas_of(chain), chain.network, [(), [TOKEN], [XLM]], 80)["rows of a damaged envelope"]
    survive(metas_of(demo_chain(8)), chain.network, [(), [COIN], [USDC]], 30)
