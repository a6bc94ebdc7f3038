"""The arms of XDR unions that the scanner knows how to read, such as the versions of ledger meta.

A later stellar-sdk can parse a new arm, but the scanner would then miss rows, or give them wrong ids or values. So any
other tag in these places stops the scan, until it is added here together with its rule in `records` or `details`.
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
    # The `details` package hashes these, reads them by their layout, or tells their arms apart.
    "TransactionEnvelope": (0, 2, 5),
    "FeeBumpTransaction.innerTx": (2,),
    "Transaction.ext": (0, 1),
    "PublicKey": (0,),
    "MuxedAccount": (0, 256),
    "Memo": (0, 1, 2, 3, 4),
    "HostFunction": (0, 1, 2, 3),
    "SorobanCredentials": (0, 1, 2, 3),
    "ClaimAtom": (0, 1, 2),
    "Asset": (0, 1, 2),
    "TrustLineAsset": (0, 1, 2, 3),
}
