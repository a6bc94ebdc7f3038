"""Decides which IP addresses a webhook may be sent to, so that a subscriber cannot reach the server's own network."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal

Allowance = bool | Literal["loopback"]
"""WEBHOOK_ALLOW_PRIVATE_TARGETS: whether private addresses are allowed too, or only those of this machine."""

REFUSAL = "the target is not a public address; the operator can allow it with WEBHOOK_ALLOW_PRIVATE_TARGETS"
_NAT64, _GLOBAL_UNICAST = IPv6Network("64:ff9b::/96"), IPv6Network("2000::/3")


def is_allowed(text: str, allowance: Allowance) -> bool:
    """Returns whether webhooks may go to the IP address in `text`. Raises ValueError if it is not an IP address."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return allowance is True or (allowance == "loopback" and address.is_loopback) or _is_public(address)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    """Returns whether the address is public. An IPv6 address that wraps an IPv4 one is judged by the inner one."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    if inner := IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.sixtofour:
        return _is_public(inner)
    return address in _GLOBAL_UNICAST and address.is_global
