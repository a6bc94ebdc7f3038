"""The chain that the data of 0.3.0 was made from. Both that release and this one must build the same bytes."""

from lumen_etl.testing import Chain, Transaction, transaction, transfer, write
from tests.support.feeds import HOLDERS, LAST, A, B, moves


def without_envelope(made):
    """Returns a transaction as 0.3.0 built it, with no envelope and so with the hash that it had then."""
    meta = made.meta
    meta.v4.diagnostic_events = []
    return Transaction(meta, made.failed)


def released_chain():
    """The ledgers of `moves`, each with a transaction whose storage changes are not in the order of their keys."""
    chain = Chain()
    chain.protocol = 26
    for ledger in range(2, LAST + 1):
        changes = [write(token, ["Balance", holder], ledger) for holder in HOLDERS[ledger % 3 :] for token in (B, A)]
        made = [*(transaction(transfer(*move[1:])) for move in moves(ledger, ledger)), transaction(*changes)]
        chain.close(*map(without_envelope, made))
    return chain
