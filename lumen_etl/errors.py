"""Errors meant for people: each message names the cause and, where there is one, the way out."""

NEEDS_A_PERSON = 3  # A command exits with this status when starting it again cannot help.


class LumenError(Exception):
    """Base of every expected failure. Commands print it without a traceback."""


class ConfigError(LumenError):
    """A setting or argument is wrong."""


class SourceError(LumenError):
    """A source could not supply a ledger."""


class MissingLedgerError(SourceError):
    """The source does not hold a ledger."""


class UnavailableError(SourceError):
    """No source holds some ledgers. Later ones may still be read."""

    def __init__(self, message: str, *, through: int) -> None:
        super().__init__(message)
        self.through = through


class XdrError(LumenError):
    """Bytes are not the XDR they should be."""


class ChainError(LumenError):
    """Ledgers do not belong to one chain, or not to this database's."""


class ProtocolError(ChainError):
    """The network has moved to a protocol that this version cannot vouch for."""


class StoreError(LumenError):
    """The database cannot be started, reached or used."""


class PluginError(LumenError):
    """A plugin is declared wrongly, or failed on a batch."""


class ArgumentError(LumenError):
    """A call's function or arguments do not fit the contract's spec."""
