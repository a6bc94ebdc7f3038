"""Defines the errors that are meant for people. Each message names the cause and, where there is one, the remedy."""

NEEDS_A_PERSON = 3  # A command exits with this status when starting it again cannot help.


class LumenError(Exception):
    """The base class of every expected failure. Commands print its message without a traceback."""


class ConfigError(LumenError):
    """A setting or argument is wrong."""


class SourceError(LumenError):
    """A source could not supply a ledger."""


class MissingLedgerError(SourceError):
    """A source does not have a ledger that was asked of it."""


class UnavailableError(SourceError):
    """No source has some ledgers, of which `through` is the last. Later ledgers may still be readable."""

    def __init__(self, message: str, *, through: int) -> None:
        super().__init__(message)
        self.through = through


class XdrError(LumenError):
    """Some bytes are not valid XDR of the expected type."""


class ChainError(LumenError):
    """Ledgers do not form one chain, or belong to another chain than the one in the database."""


class ProtocolError(ChainError):
    """The network has moved to a protocol that this version of Lumen ETL may read wrongly."""


class StoreError(LumenError):
    """The database cannot be started, reached or used."""


class PluginError(LumenError):
    """A plugin is declared wrongly, or failed on a batch."""


class ArgumentError(LumenError):
    """A call's function or arguments do not fit the contract's interface."""
