"""Encodes and checks single strkeys, which are Stellar's base32 addresses.

stellar-sdk can do this too, but importing it would cost every process a second.
"""

import base64
import binascii
import re
from functools import lru_cache

_CONTRACT = re.compile(r"C[A-D][A-Z2-7]{54}")
_CONTRACT_VERSION, _ACCOUNT_VERSION = b"\x10", b"\x30"

ANY_ADDRESS = r"[GCMBLW][A-Z2-7]{55,68}"


def contract_address(contract_hash: bytes) -> str:
    return _strkey(_CONTRACT_VERSION + contract_hash)


def account_address(public_key: bytes) -> str:
    return _strkey(_ACCOUNT_VERSION + public_key)


def _strkey(body: bytes) -> str:
    return base64.b32encode(body + binascii.crc_hqx(body, 0).to_bytes(2, "little")).decode()


def key_bytes(address: str) -> bytes:
    """Returns the 32 bytes inside an address: a contract's hash, or an account's public key."""
    return base64.b32decode(address)[1:33]


@lru_cache(maxsize=4096)
def _has_checksum(address: str) -> bool:
    return contract_address(key_bytes(address)) == address


def is_contract(address: str) -> bool:
    return bool(_CONTRACT.fullmatch(address)) and _has_checksum(address)


def is_address(text: str) -> bool:
    """Tells whether the text is a strkey with a valid checksum, for any kind of address."""
    if not re.fullmatch(ANY_ADDRESS, text) or len(text) not in (56, 58, 69):
        return False
    raw = base64.b32decode(text + "=" * (-len(text) % 8))
    return binascii.crc_hqx(raw[:-2], 0) == int.from_bytes(raw[-2:], "little")


def split_muxed(address: str) -> tuple[str, int]:
    """Returns the `G…` account and the numeric id inside a valid `M…` address."""
    raw = base64.b32decode(address + "=" * (-len(address) % 8))
    return account_address(raw[1:33]), int.from_bytes(raw[33:41])


def is_muxed_account(address: str) -> bool:
    return address.startswith("M") and len(address) == 69 and is_address(address)
