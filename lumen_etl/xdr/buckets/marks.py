"""The places in a history archive's records that the walker notes. A *mark* is one of these numbers with an address.

A bucket's record holds either a whole ledger entry or only the key of one, so most marks have a place in both.
"""

from lumen_etl.xdr.marks import TRUSTLINE_ASSET

# `AssetTable` looks for the ledger scanner's marks of assets, so the numbers here lie above all of that scanner's.
FIRST = 128
RECORD_END, MODIFIED, HOLDER_END, ASSET_END, BALANCE, TTL_HASH, LIVE_UNTIL = range(FIRST, FIRST + 7)
OWNER, KEY, DURABILITY, KEY_END, VALUE_END, CODE_HASH, CODE = range(FIRST + 7, FIRST + 14)
COUNT = 14

ENTRY_MARKS = {
    "LedgerEntry.lastModifiedLedgerSeq": MODIFIED,
    "AccountEntry.accountID$": HOLDER_END,
    "AccountEntry.balance": BALANCE,
    "LedgerKey.account.accountID$": HOLDER_END,
    "TrustLineEntry.accountID$": HOLDER_END,
    "TrustLineEntry.asset": TRUSTLINE_ASSET,
    "TrustLineEntry.balance": BALANCE,
    "LedgerKey.trustLine.accountID$": HOLDER_END,
    "LedgerKey.trustLine.asset": TRUSTLINE_ASSET,
    "LedgerKey.trustLine.asset$": ASSET_END,
    "TTLEntry.keyHash": TTL_HASH,
    "TTLEntry.liveUntilLedgerSeq": LIVE_UNTIL,
    "LedgerKey.ttl.keyHash": TTL_HASH,
    **{
        f"{parent}.{field}": mark
        for parent in ("ContractDataEntry", "LedgerKey.contractData")
        for field, mark in (("contract", OWNER), ("key", KEY), ("durability", DURABILITY), ("durability$", KEY_END))
    },
    "ContractDataEntry.val$": VALUE_END,
    "ContractCodeEntry.hash": CODE_HASH,
    "ContractCodeEntry.code": CODE,
    "LedgerKey.contractCode.hash": CODE_HASH,
}
