"""Stellar networks, each identified by its passphrase."""

import hashlib
import re
from dataclasses import dataclass
from functools import lru_cache

from lumen_etl.chain.addresses import contract_address, is_address, key_bytes

PASSPHRASES = {
    "mainnet": "Public Global Stellar Network ; September 2015",
    "testnet": "Test SDF Network ; September 2015",
    "futurenet": "Test SDF Future Network ; October 2022",
}
PUBLIC_LAKES = {
    "mainnet": "s3://aws-public-blockchain/v1.1/stellar/ledgers/pubnet",
    "testnet": "s3://aws-public-blockchain/v1.1/stellar/ledgers/testnet",
}
PUBLIC_RPCS = {
    "mainnet": (
        "https://mainnet.sorobanrpc.com",
        "https://rpc.lightsail.network/",
        "https://soroban-rpc.mainnet.stellar.gateway.fm",
    ),
    "testnet": ("https://soroban-testnet.stellar.org",),
    "futurenet": ("https://rpc-futurenet.stellar.org",),
}
SIMULATED_PASSPHRASE = "Lumen ETL simulated network ; not a real chain"

_ISSUED_ASSET = re.compile(r"([A-Za-z0-9]{1,12}):(G[A-D][A-Z2-7]{54})")


@dataclass(frozen=True)
class Network:
    passphrase: str

    @classmethod
    def named(cls, name_or_passphrase: str) -> "Network":
        """Returns the network with a well-known name, such as `mainnet`, or else the one with this passphrase."""
        return cls(PASSPHRASES.get(name_or_passphrase.lower(), name_or_passphrase))

    @property
    def name(self) -> str:
        return next((name for name, passphrase in PASSPHRASES.items() if passphrase == self.passphrase), "custom")

    @property
    def can_be_reset(self) -> bool:
        """Whether the network can start over from its first ledger under the same passphrase."""
        return self.name != "mainnet"

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.passphrase.encode()).digest()

    def asset_contract(self, asset: str) -> str | None:
        """Returns the address of the Stellar Asset Contract of `native` or `CODE:ISSUER`, and None for other text."""
        return _asset_contract(self, asset) if len(asset) <= 69 else None

    def asset_contract_hash(self, asset_xdr: bytes) -> bytes:
        """Derives the hash of an asset's contract as stellar-core does, from the network and the asset."""
        # The two numbers are the tags ENVELOPE_TYPE_CONTRACT_ID and CONTRACT_ID_PREIMAGE_FROM_ASSET.
        return hashlib.sha256((8).to_bytes(4) + self.id + (1).to_bytes(4) + asset_xdr).digest()

    def __str__(self) -> str:
        if self.passphrase == SIMULATED_PASSPHRASE:
            return "the simulated network"
        return f'"{self.passphrase}"' if self.name == "custom" else self.name


@lru_cache(maxsize=65_536)
def _asset_contract(network: Network, asset: str) -> str | None:
    """Parses `native` or `CODE:ISSUER` and returns its contract's address, or None if the text is neither."""
    if asset == "native":
        asset_xdr = bytes(4)
    elif match := _ISSUED_ASSET.fullmatch(asset):
        code, issuer = match[1].encode(), match[2]
        if not is_address(issuer):
            return None
        kind, width = (1, 4) if len(code) <= 4 else (2, 12)
        asset_xdr = kind.to_bytes(4) + code.ljust(width, b"\0") + bytes(4) + key_bytes(issuer)
    else:
        return None
    return contract_address(network.asset_contract_hash(asset_xdr))
