"""Chooses which of the configured sources serves each range of ledgers."""

import logging
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property

from lumen_etl.chain.headers import Header
from lumen_etl.chain.networks import PUBLIC_RPCS, Network
from lumen_etl.chain.ranges import Ranges, Span
from lumen_etl.config.settings import Settings
from lumen_etl.errors import ConfigError, MissingLedgerError, SourceError, UnavailableError
from lumen_etl.sources.base import Source, headers_of
from lumen_etl.sources.extract.reader import Extract
from lumen_etl.sources.lake import Lake
from lumen_etl.sources.public_lakes import public_lake
from lumen_etl.sources.rpc import Health, RefusedError, RpcClient, RpcError
from lumen_etl.sources.rpc_events import RpcEvents
from lumen_etl.sources.rpc_ledgers import RpcLedgers
from lumen_etl.store.coverage.scope import Scope

_log = logging.getLogger(__name__)

# A follower at the tip asks for a few ledgers at a time, and should not fetch an extract's manifest for those.
_LEDGERS_WORTH_A_REFRESH = 100


class Sources:
    """Joins the sources into one history: an extract first, then RPC for what it retains, and then the lake.

    Nothing is contacted until it is needed, so reading `network`, `lake` or `rpc` for the first time can make a
    request.
    """

    def __init__(self, settings: Settings, network: Network | None = None, *, live: bool = False) -> None:
        """`network` is the database's network, if known. `live` asks for an RPC server even if a lake is given."""
        self._settings = settings
        self._known_network = settings.chosen_network or network
        self._live = live
        self._health: Health | None = None
        self._is_rpc_down = False

    @cached_property
    def network(self) -> Network:
        """The network that the settings or the database name, or else the one that a source reports."""
        if self._known_network:
            return self._known_network
        if self._settings.rpc_url and self.rpc:
            return self.rpc.network()
        if self._settings.lake_url and self.lake:
            return self.lake.network
        if self.extract:
            return self.extract.network
        raise ConfigError("there is no source of ledgers: give --network, --rpc or --lake")

    @cached_property
    def rpc_urls(self) -> tuple[str, ...]:
        """The RPC servers that were given, or else the network's public ones, unless a lake or extract is given."""
        if self._settings.rpc_url or (self._settings.names_a_source and not self._live):
            return self._settings.rpc_url
        return PUBLIC_RPCS.get(self.network.name, ())

    @cached_property
    def rpc(self) -> RpcClient | None:
        return RpcClient.of(self._settings, self.rpc_urls, self._known_network)

    def take_counts(self) -> Mapping[str, int]:
        """Returns the numbers of RPC calls and errors since the last time, and resets them."""
        client = vars(self).get("rpc")  # Unless it has been made, there is nothing to count.
        return client.take_counts() if client else {}

    def rpc_to_follow(self) -> RpcClient:
        if self.rpc is None:
            raise ConfigError(f"following {self.network} needs an RPC server: give --rpc (RPC_URL)")
        return self.rpc

    @cached_property
    def lake(self) -> Lake | None:
        """The lake that was given, or else the network's public one, if it has one."""
        if not self._settings.lake_url:
            return public_lake(self.network, self.rpc)
        network = self.network if self._settings.rpc_url else self._known_network
        return Lake(self._settings.lake_url, network, signed=self._settings.lake_credentials)

    @cached_property
    def extract(self) -> Extract | None:
        """The extract that was given, if any."""
        settings = self._settings
        if not settings.extract_url:
            return None
        network = self.network if settings.rpc_url or settings.lake_url else self._known_network
        return Extract(settings.extract_url, network, signed=settings.lake_credentials)

    def is_extracted(self, ledger: int) -> bool:
        return bool(self.extract and self.extract.ledgers.span_of(ledger))

    @cached_property
    def rpc_ledgers(self) -> RpcLedgers:
        assert self.rpc
        return RpcLedgers(self.rpc, self.network)

    @cached_property
    def rpc_events(self) -> RpcEvents:
        assert self.rpc
        return RpcEvents(self.rpc, self._settings.page_size, self._settings.max_protocol)

    @property
    def gives_state(self) -> bool:
        """Whether every range read will include storage changes."""
        return self._settings.reads_whole_ledgers or not self.rpc_urls

    def poll(self) -> Health:
        """Asks the RPC server which ledgers it has now."""
        assert self.rpc
        self._health, self._is_rpc_down = self.rpc.health(), False
        return self._health

    def lake_stands_in(self, ledger: int) -> bool:
        """Tells whether to read this ledger from the lake because the RPC server is down or has fallen behind it."""
        if not self._is_rpc_down:
            try:
                health = self._health or self.poll()
                if not health.is_stale or ledger <= health.latest_ledger:
                    return False
            except RpcError as error:
                if not self._lake_has(ledger):
                    raise
                _log.warning("%s; reading from the lake", error)
                self._is_rpc_down = True  # Every further try would wait through all of its retries.
        return self._lake_has(ledger)

    def _lake_has(self, ledger: int) -> bool:
        try:
            return bool(self.lake and self.lake.header(ledger))
        except SourceError:
            return False

    def pick(self, span: Span, *, with_state: bool) -> tuple[Source, Span]:
        """Returns the source for the start of the span, and the part of the span to read from it.

        `with_state` asks for a source that gives storage changes too.
        """
        if self.extract:
            wanted = Ranges([span])
            if wanted - self.extract.ledgers and (span.size >= _LEDGERS_WORTH_A_REFRESH or not self.rpc_urls):
                self.extract.refresh_if_due()
            if extracted := (wanted & self.extract.ledgers).span_of(span.first):
                return self.extract, extracted
            span = next(iter(wanted - self.extract.ledgers))
            if self.rpc is None and self.lake is None:
                problem = f"ledgers {span} are not in the extract {self.extract}, which holds {self.extract.ledgers}"
                raise UnavailableError(f"{problem}; give --lake or --rpc", through=span.last)
        if self.rpc is None:
            if self.lake is None:
                raise ConfigError(f"{self.network} has no public source of ledgers: give --rpc or --lake")
            return self.lake, span
        if self.lake_stands_in(span.last) and self.lake:
            return self.lake, span
        oldest = (self._health or self.poll()).oldest_ledger
        if span.first >= oldest:
            return self.rpc_ledgers if with_state or self.gives_state else self.rpc_events, span
        older = Span(span.first, min(span.last, oldest - 1))
        if self.lake:
            return self.lake, older
        try:
            self.rpc_ledgers.header(span.first)  # A server backed by a lake has more than it says.
        except RefusedError:
            problem = f"ledgers {older} are older than the RPC server keeps, and there is no lake"
            remedy = f"give --lake, or give them up with `lumen-etl skip --from {older.first} --to {older.last}`"
            raise UnavailableError(f"{problem}; {remedy}", through=older.last) from None
        return self.rpc_ledgers, older

    def header(self, ledger: int) -> Header:
        if self.extract and self.is_extracted(ledger):
            return self.extract.header(ledger)
        source, span = self.pick(Span(ledger, ledger), with_state=True)
        with closing(source.read(Scope(span))) as ledgers:
            return headers_of(next(ledgers))[0]

    def extent(self) -> Span | None:
        """Returns the span from the oldest ledger on offer to the newest, or None if the sources cannot tell."""
        if not self.extract:
            return self._extent_of_lake_and_rpc()
        others = self._extent_of_lake_and_rpc() if self._settings.lake_url or self.rpc_urls else None
        return next(iter((self.extract.ledgers | Ranges([others] if others else [])).hull), None)

    def _extent_of_lake_and_rpc(self) -> Span | None:
        in_lake = self.lake.extent() if self.lake else None
        if self.rpc is None or (in_lake and self.lake_stands_in(in_lake.last) and self._is_rpc_down):
            return in_lake
        health = self.poll()
        retained = Span(health.oldest_ledger, health.latest_ledger)
        if in_lake is None:
            return retained
        last = max(retained.last, in_lake.last) if health.is_stale else retained.last
        return Span(min(retained.first, in_lake.first), last)

    def clip(self, span: Span) -> Span:
        """Cuts a span to what exists, which can leave it empty. A hole inside a lake is still an error."""
        if self.is_extracted(span.first) and self.is_extracted(span.last):
            return span
        if self.rpc:
            return (
                span if self.lake_stands_in(span.last) else Span(span.first, min(span.last, self.poll().latest_ledger))
            )
        try:
            for ledger in span:  # Fetching its two ends is much quicker than listing a large lake.
                self.header(ledger)
        except (MissingLedgerError, UnavailableError):
            if available := self.extent():
                return Span(max(span.first, available.first), min(span.last, available.last))
        return span
