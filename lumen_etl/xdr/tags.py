"""The XDR tags of the types of ScVal, which is the type of every value that a contract stores or emits."""

BOOL, VOID, ERROR, U32, I32, U64, I64, TIMEPOINT, DURATION, U128, I128, U256, I256 = range(13)
BYTES, STRING, SYMBOL, VEC, MAP, ADDRESS = range(13, 19)
CONTRACT_INSTANCE, LEDGER_KEY_CONTRACT_INSTANCE, LEDGER_KEY_NONCE, EXECUTABLE_TAG = range(19, 23)
