"""Which addresses a webhook may be sent to."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal

Allowance = bool | Literal["loopback"]

REFUSAL = "the target is not a public address; the operator can allow it with WEBHOOK_ALLOW_PRIVATE_TARGETS"
_NAT64, _GLOBAL_UNICAST = IPv6Network("64:ff9b::/96"), IPv6Network("2000::/3")


def is_allowed(text: str, allowance: Allowance) -> bool:
    """Raises ValueError for text that is not an address."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return allowance is True or (allowance == "loopback" and address.is_loopback) or _is_public(address)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    if inner := IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.sixtofour:
        return _is_public(inner)
    return address in _GLOBAL_UNICAST and address.is_global
