"""The places in a ledger's XDR that the scanner notes as it walks over them.

A *mark* is one of the numbers below together with an address. `records` turns the first group into events and storage
changes, and the `details` package turns the rest into transactions, calls, trades, balances and lifetimes.
"""

# The header's marks come first, and are also indexes into the scanner's `header` array.
HASH, PROTOCOL, PARENT, CLOSE_TIME, SEQUENCE, HEADER_END = range(6)
TRANSACTION, RESULT, OPERATION, AFTER_OPERATIONS, CALL_EVENTS, STAGE, UPGRADES, EVICTIONS = range(6, 14)
EMITTER, EVENT_TYPE, OWNER, DURABILITY, PART, END, CODE = range(14, 21)
CREATED, UPDATED, REMOVED, RESTORED, EVICTED = range(21, 26)

FIRST_DETAIL = 26
# In a transaction's result. A trade is five marks in a row: its offer or pool, then an asset and an amount, twice.
FEE, INNER_RESULT, OPERATION_RESULT, INVOCATION_RESULT, OFFER, POOL, TRADE_ASSET, TRADE_AMOUNT = range(26, 34)
# In a transaction's meta. A trustline is two marks in a row: its asset, then one of the three that follow that.
FEE_CHANGES, APPLY_CHANGES, REFUND_CHANGES, RETURN_VALUE, OPTIONAL_RETURN_VALUE, RETURN_VALUE_END = range(34, 40)
OLD_ACCOUNT, NEW_ACCOUNT, NO_ACCOUNT, TRUSTLINE_ASSET, OLD_TRUSTLINE, NEW_TRUSTLINE, NO_TRUSTLINE = range(40, 47)
TTL, LIVE_UNTIL, NO_TTL, CODE_KEY, CODE_KEY_END = range(47, 52)
# In a diagnostic event, in this order.
DIAGNOSTIC, DIAGNOSTIC_TYPE, DIAGNOSTIC_TOPIC, DIAGNOSTIC_DATA, DIAGNOSTIC_END = range(52, 57)
# In an envelope. The mark of an account lies at its end, so that its key is the 32 bytes before it, muxed or not.
FEE_BUMP, FEE_SOURCE, BODY_V0, BODY, BODY_END, SOURCE, MEMO, MEMO_END, OPERATION_SOURCE, OPERATION_BODY = range(57, 67)
CALLEE, FUNCTION, ARGUMENTS, ARGUMENTS_END, CREDENTIALS, SIGNER, SIGNER_END = range(67, 74)
FOOTPRINT_OWNER, FOOTPRINT_KEY, FOOTPRINT_END, FOOTPRINT_CODE, FOOTPRINT_CODE_END = range(74, 79)

_RECORD_MARKS = {
    "LedgerHeaderHistoryEntry.hash": HASH,
    "LedgerHeader.ledgerVersion": PROTOCOL,
    "LedgerHeader.previousLedgerHash": PARENT,
    "StellarValue.closeTime": CLOSE_TIME,
    "LedgerHeader.ledgerSeq": SEQUENCE,
    "LedgerHeaderHistoryEntry.header$": HEADER_END,
    "TransactionResultPair.transactionHash": TRANSACTION,
    "TransactionResult.result": RESULT,
    "OperationMeta.changes": OPERATION,
    "OperationMetaV2.changes": OPERATION,
    **{f"TransactionMetaV{version}.txChangesAfter": AFTER_OPERATIONS for version in (2, 3, 4)},
    "SorobanTransactionMeta.events": CALL_EVENTS,
    "TransactionEvent.stage": STAGE,
    "UpgradeEntryMeta.changes": UPGRADES,
    **{f"LedgerCloseMetaV{version}.evictedKeys": EVICTIONS for version in (1, 2)},
    "ContractEvent.contractID": EMITTER,
    "ContractEvent.type": EVENT_TYPE,
    "ContractEvent.body.v0.topics[]": PART,
    "ContractEvent.body.v0.data": PART,
    "ContractEvent.body.v0.data$": END,
    "LedgerEntryChange.created": CREATED,
    "LedgerEntryChange.updated": UPDATED,
    "LedgerEntryChange.removed": REMOVED,
    "LedgerEntryChange.restored": RESTORED,
    "ContractDataEntry.contract": OWNER,
    "ContractDataEntry.key": PART,
    "ContractDataEntry.durability": DURABILITY,
    "ContractDataEntry.val": PART,
    "ContractDataEntry.val$": END,
    "ContractCodeEntry.code": CODE,
    "LedgerKey.contractData.contract": OWNER,
    "LedgerKey.contractData.key": PART,
    "LedgerKey.contractData.durability": DURABILITY,
    "LedgerKey.contractData.durability$": END,
}
_ATOMS = ("ClaimOfferAtomV0", "ClaimOfferAtom", "ClaimLiquidityAtom")
_RESULT_METAS = ("TransactionResultMeta", "TransactionResultMetaV1")
_DETAIL_MARKS = {
    "TransactionResult.feeCharged": FEE,
    "InnerTransactionResult.result": INNER_RESULT,
    "TransactionResult.result.results[]": OPERATION_RESULT,
    "InnerTransactionResult.result.results[]": OPERATION_RESULT,
    "OperationResult.tr.invokeHostFunctionResult": INVOCATION_RESULT,
    "ClaimOfferAtomV0.offerID": OFFER,
    "ClaimOfferAtom.offerID": OFFER,
    "ClaimLiquidityAtom.liquidityPoolID$": POOL,
    **{f"{atom}.asset{side}": TRADE_ASSET for atom in _ATOMS for side in ("Sold", "Bought")},
    **{f"{atom}.amount{side}": TRADE_AMOUNT for atom in _ATOMS for side in ("Sold", "Bought")},
    **{f"{meta}.feeProcessing": FEE_CHANGES for meta in _RESULT_METAS},
    **{f"{meta}.txApplyProcessing": APPLY_CHANGES for meta in _RESULT_METAS},
    "TransactionResultMetaV1.postTxApplyFeeProcessing": REFUND_CHANGES,
    "SorobanTransactionMeta.returnValue": RETURN_VALUE,
    "SorobanTransactionMeta.returnValue$": RETURN_VALUE_END,
    "SorobanTransactionMetaV2.returnValue": OPTIONAL_RETURN_VALUE,
    "SorobanTransactionMetaV2.returnValue$": RETURN_VALUE_END,
    "AccountEntry.balance": NEW_ACCOUNT,
    "LedgerKey.account.accountID$": NO_ACCOUNT,
    "TrustLineEntry.asset": TRUSTLINE_ASSET,
    "TrustLineEntry.balance": NEW_TRUSTLINE,
    "LedgerKey.trustLine.asset": TRUSTLINE_ASSET,
    "LedgerKey.trustLine.asset$": NO_TRUSTLINE,
    "TTLEntry.keyHash": TTL,
    "TTLEntry.liveUntilLedgerSeq": LIVE_UNTIL,
    "LedgerKey.ttl.keyHash": NO_TTL,
    "LedgerKey.contractCode": CODE_KEY,
    "LedgerKey.contractCode$": CODE_KEY_END,
}
_OLD_VALUE_MARKS = {
    "AccountEntry.balance": OLD_ACCOUNT,
    "TrustLineEntry.asset": TRUSTLINE_ASSET,
    "TrustLineEntry.balance": OLD_TRUSTLINE,
}
_DIAGNOSTIC_MARKS = {
    "ContractEvent.contractID": DIAGNOSTIC,
    "ContractEvent.type": DIAGNOSTIC_TYPE,
    "ContractEvent.body.v0.topics[]": DIAGNOSTIC_TOPIC,
    "ContractEvent.body.v0.data": DIAGNOSTIC_DATA,
    "ContractEvent.body.v0.data$": DIAGNOSTIC_END,
}
_ENVELOPE_MARKS = {
    "FeeBumpTransactionEnvelope.tx": FEE_BUMP,
    "FeeBumpTransaction.feeSource$": FEE_SOURCE,
    "TransactionV0Envelope.tx": BODY_V0,
    "TransactionV1Envelope.tx": BODY,
    **{f"{kind}Envelope.tx$": BODY_END for kind in ("TransactionV0", "TransactionV1", "FeeBumpTransaction")},
    "TransactionV0.sourceAccountEd25519$": SOURCE,
    "Transaction.sourceAccount$": SOURCE,
    **{f"{kind}.memo": MEMO for kind in ("TransactionV0", "Transaction")},
    **{f"{kind}.memo$": MEMO_END for kind in ("TransactionV0", "Transaction")},
    "Operation.sourceAccount": OPERATION_SOURCE,
    "Operation.body": OPERATION_BODY,
    "InvokeContractArgs.contractAddress": CALLEE,
    "InvokeContractArgs.functionName": FUNCTION,
    "InvokeContractArgs.args": ARGUMENTS,
    "InvokeContractArgs.args$": ARGUMENTS_END,
    "SorobanAuthorizationEntry.credentials": CREDENTIALS,
    "SorobanAddressCredentials.address": SIGNER,
    "SorobanAddressCredentials.address$": SIGNER_END,
    "LedgerKey.contractData.contract": FOOTPRINT_OWNER,
    "LedgerKey.contractData.key": FOOTPRINT_KEY,
    "LedgerKey.contractData.durability$": FOOTPRINT_END,
    "LedgerKey.contractCode": FOOTPRINT_CODE,
    "LedgerKey.contractCode$": FOOTPRINT_CODE_END,
}

MARKS = _RECORD_MARKS | _DETAIL_MARKS
INSIDE: dict[str, dict[str, int]] = {
    **{f"LedgerCloseMetaV{version}.txSet": _ENVELOPE_MARKS for version in (0, 1, 2)},
    "LedgerEntryChange.state": _OLD_VALUE_MARKS,  # This is the value before a change, and not a write.
    "DiagnosticEvent.event": _DIAGNOSTIC_MARKS,  # Diagnostics repeat the real events, and include rolled-back ones.
    **{f"LedgerCloseMetaV{version}.scpInfo": {} for version in (0, 1, 2)},
    "LedgerCloseMetaV1.unused": {},
    "SorobanAuthorizationEntry.rootInvocation": {},  # It names the calls that are allowed, which need not be made.
    "RevokeSponsorshipOp.ledgerKey": {},
}
"""The fields within which other marks apply, because the same types mean something else there."""
