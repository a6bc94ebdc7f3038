"""Keeps the balances of a simulated chain's accounts and trustlines, and writes the ledger entries that change them.

An asset is named `native` or `CODE:ISSUER`.
"""

from collections.abc import Iterator
from functools import lru_cache

from stellar_sdk import Asset, MuxedAccount, xdr
from stellar_sdk import scval as sdk

from lumen_etl.chain.addresses import account_address
from lumen_etl.chain.networks import Network
from lumen_etl.testing.actions import entry_change, sc_address

OPENING_BALANCE = 10**14
"""What an account holds of an asset that it sends or receives before `balance` has set the amount."""

_MOST = 2**63 - 1
# For each event of an asset, this gives the sign with which its amount goes to each address among its topics.
_SIGNS = {b"transfer": (-1, 1), b"mint": (1,), b"burn": (-1,), b"clawback": (-1,), b"fee": (-1,)}


@lru_cache(maxsize=4096)
def asset_xdr(asset: str) -> xdr.Asset:
    return (Asset.native() if asset == "native" else Asset(*asset.split(":"))).to_xdr_object()


@lru_cache(maxsize=4096)
def muxed_xdr(address: str) -> xdr.MuxedAccount:
    return MuxedAccount.from_account(address).to_xdr_object()


def account_xdr(address: str) -> xdr.AccountID:
    if not (account_id := sc_address(address).account_id):
        raise ValueError(f"{address} is not an account's address, which starts with G")
    return account_id


def _trustline_asset(asset: str) -> xdr.TrustLineAsset:
    issued = asset_xdr(asset)
    return xdr.TrustLineAsset(issued.type, issued.alpha_num4, issued.alpha_num12)


def _change(holder: str, asset: str, amount: int, kind: str) -> xdr.LedgerEntryChange:
    """Returns a change of this kind to the account, or to the trustline, that holds a balance."""
    if not 0 <= amount <= _MOST:
        raise ValueError(f"{holder} cannot hold {amount} of {asset}")
    owner, held, zero = account_xdr(holder), xdr.Int64(amount), xdr.Uint32(0)
    if asset == "native":
        sequence, domain, thresholds = xdr.SequenceNumber(xdr.Int64(0)), xdr.String32(b""), xdr.Thresholds(b"\1\0\0\0")
        entry = xdr.AccountEntry(
            owner, held, sequence, zero, None, zero, domain, thresholds, [], xdr.AccountEntryExt(0)
        )
        return entry_change(xdr.LedgerEntryData(xdr.LedgerEntryType.ACCOUNT, account=entry), kind)
    limit, authorized = xdr.Int64(_MOST), xdr.Uint32(1)
    line = xdr.TrustLineEntry(owner, _trustline_asset(asset), held, limit, authorized, xdr.TrustLineEntryExt(0))
    return entry_change(xdr.LedgerEntryData(xdr.LedgerEntryType.TRUSTLINE, trust_line=line), kind)


def _key(holder: str, asset: str) -> xdr.LedgerKey:
    if asset == "native":
        return xdr.LedgerKey(xdr.LedgerEntryType.ACCOUNT, account=xdr.LedgerKeyAccount(account_xdr(holder)))
    line = xdr.LedgerKeyTrustLine(account_xdr(holder), _trustline_asset(asset))
    return xdr.LedgerKey(xdr.LedgerEntryType.TRUSTLINE, trust_line=line)


class BalanceWrite(xdr.LedgerEntryChange):
    """A change to an account or a trustline, which the chain completes with the value before it."""

    def __init__(self, holder: str, asset: str, amount: int | None) -> None:
        self.holder, self.asset, self.amount = holder, asset, amount
        if amount is None:
            super().__init__(xdr.LedgerEntryChangeType.LEDGER_ENTRY_REMOVED, removed=_key(holder, asset))
        else:
            super().__init__(**vars(_change(holder, asset, amount, "updated")))


def balance(holder: str, amount: int | None, asset: str = "native") -> xdr.LedgerEntryChange:
    """Returns a write of an account's balance, which emits no event. None removes the account or the trustline.

    It is a creation if the chain has no such balance yet.
    """
    return BalanceWrite(holder, asset, amount)


class Accounts:
    """The balances of one chain, by holder and asset. A balance is None once it has been removed."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._balances: dict[tuple[str, str], int | None] = {}

    def charge_fee(self, meta: xdr.TransactionMeta) -> list[xdr.LedgerEntryChange]:
        """Takes the fee that a transaction's events report, and returns the changes."""
        return [change for fee in (meta.v4.events if meta.v4 else ()) for change in self._follow(fee.event)]

    def apply(self, operation: xdr.OperationMetaV2, *, follows_events: bool) -> xdr.OperationMetaV2:
        """Returns an operation's meta with the changes to balances that its events report, then those that it sets."""
        changes = [change for event in operation.events for change in self._follow(event)] if follows_events else []
        for change in operation.changes.ledger_entry_changes:
            if isinstance(change, BalanceWrite):
                place = change.holder, change.asset
                before = self._balances.get(place, OPENING_BALANCE if change.amount is None else None)
                changes += self._set(*place, before, change.amount)
            else:
                changes.append(change)
        return xdr.OperationMetaV2(operation.ext, xdr.LedgerEntryChanges(changes), operation.events)

    def _set(self, holder: str, asset: str, before: int | None, after: int | None) -> list[xdr.LedgerEntryChange]:
        self._balances[holder, asset] = after
        if before is None:
            return [] if after is None else [_change(holder, asset, after, "created")]
        return [_change(holder, asset, before, "state"), BalanceWrite(holder, asset, after)]

    def _follow(self, event: xdr.ContractEvent) -> Iterator[xdr.LedgerEntryChange]:
        """Yields the changes to accounts' balances that an event reports, if an asset's own contract emitted it."""
        body = event.body.v0
        if not (body and body.topics and body.topics[0].sym and (signs := _SIGNS.get(body.topics[0].sym.sc_symbol))):
            return
        name = body.topics[-1].str
        asset = name.sc_string.decode(errors="replace") if name else "native"
        token = self._network.asset_contract(asset)
        if not token or event.contract_id != sc_address(token).contract_id:
            return
        amount = sdk.from_int128(body.data.map.sc_map[0].val if body.data.map else body.data)
        for topic, sign in zip(body.topics[1:], signs, strict=False):
            if topic.address and topic.address.account_id and (key := topic.address.account_id.account_id.ed25519):
                holder = account_address(key.uint256)
                if not asset.endswith(holder):  # An issuer has no trustline to its own asset.
                    before = self._balances.get((holder, asset), OPENING_BALANCE)
                    yield from self._set(holder, asset, before, (before or 0) + sign * amount)
