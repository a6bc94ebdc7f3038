"""The versions of ledger meta whose events and storage changes the scanner knows how to number.

A later stellar-sdk can parse a new version, but the scanner would then miss its events or give them wrong ids. So any
other tag in these places stops the scan, until it is added here together with its rule in `records`.
"""

KNOWN_TAGS = {
    "LedgerCloseMeta": (0, 1, 2),
    "LedgerCloseMetaExt": (0, 1),
    "TransactionResultMetaV1.ext": (0,),
    "TransactionMeta": (0, 1, 2, 3, 4),
    "TransactionMetaV3.ext": (0,),
    "TransactionMetaV4.ext": (0,),
    "SorobanTransactionMetaExt": (0, 1),
    "OperationMetaV2.ext": (0,),
    "LedgerEntryChange": (0, 1, 2, 3, 4),
    "ContractDataEntry.ext": (0,),
    "ContractEvent.ext": (0,),
    "ContractEvent.body": (0,),
}
