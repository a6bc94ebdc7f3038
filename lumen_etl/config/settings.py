"""Declares every setting, and loads them from a command's options, the environment and `.env`, in that order.

A field's name in upper case is its environment variable. Its docstring is its description in docs/reference.md.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.networks import PASSPHRASES, Network
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.chain.selectors import is_wasm_choice, selection_of
from lumen_etl.config.typos import typos_in_environment, typos_in_file
from lumen_etl.errors import ConfigError

DEFAULT_PARTITION_LEDGERS = 10_000
MIN_KEY_CHARS = 32
_URL = re.compile(r"https?://([^/@]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?].*)?", re.IGNORECASE)
_HOST = r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?"
_ORIGIN = rf"\*|null|[a-z][a-z0-9+.-]*://{_HOST}/?"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d\d0")
ENV_FILE = Path(".env")


def _split_list(value: Any, item_pattern: str = r"[^\s,]+") -> tuple[str, ...]:
    """Returns the items of a list that is written as text. By default, commas and spaces separate them."""
    text = value if isinstance(value, str) else ",".join(value)
    if not (items := tuple(re.findall(item_pattern, text))) and text:
        raise ValueError("the list has separators but no items")
    return items


def _require_form(items: tuple[str, ...], pattern: str, example: str) -> tuple[str, ...]:
    """Returns the items, or raises ValueError if one does not match the pattern."""
    for number, item in enumerate(items, 1):
        if not re.fullmatch(pattern, item, re.IGNORECASE):
            raise ValueError(f"item {number} is not like {example}; separate items with commas, without quotes")
    return items


TextList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_list)]


class Settings(BaseSettings):
    """The settings of one process. They are immutable, and a field that may hold a secret has `repr=False`."""

    model_config = SettingsConfigDict(
        env_file=ENV_FILE, env_file_encoding="utf-8-sig", extra="ignore", frozen=True, allow_inf_nan=False
    )

    database_url: str | None = Field(None, repr=False)
    """The URL of a PostgreSQL database, version 15 or later. If it is unset, a private server runs in `LUMEN_HOME`."""
    database_schema: str | None = Field(None, pattern=r"^[a-z_][a-z0-9_]{0,62}$")
    """The schema that holds the views, at first `public`. The database remembers it. A new value moves the views."""
    lumen_home: Path = Path(".lumen")
    """The folder for local state: the private server's data, key files and logs."""
    network: str | None = None
    """`mainnet`, `testnet`, `futurenet` or a passphrase. If it is unset, the network is the source's, or else the one
    used last."""
    lake_url: str | None = Field(None, repr=False)
    """A SEP-54 data lake: a path, `s3://`, `gs://` or `https://`. If it is unset, mainnet and testnet use the public
    lake."""
    extract_url: str | None = Field(None, repr=False)
    """An extract to read ahead of the lake and RPC: a path, `s3://`, `gs://` or `https://`."""
    extract_out_url: str | None = Field(None, repr=False)
    """Where `lumen-etl extract` writes: a path, `s3://` or `gs://`. When it is set, Dagster has the asset `extract`."""
    lake_credentials: bool = False
    """Sign S3 and GCS requests to the lake, the extract and the history archive with the cloud's usual credentials.
    Otherwise they are anonymous."""
    history_archive_url: str | None = Field(None, repr=False)
    """The history archive that `snapshot` reads: a path, `s3://`, `gs://` or `https://`. If it is unset, the network's
    public archive is used."""
    rpc_url: Annotated[tuple[str, ...], NoDecode] = Field((), repr=False)
    """Stellar RPC servers, separated by commas. When one fails, the next is used. If it is unset, `up` and `follow` use
    the network's public servers, and so does `backfill` when it has no lake."""
    rpc_headers: Annotated[dict[str, str], NoDecode] = Field({}, repr=False)
    """Headers to send to every RPC server, as `Name: value`, separated by semicolons."""
    rpc_method: Literal["auto", "ledgers", "events"] = "auto"
    """How RPC is read. `ledgers` reads everything. `events` is far cheaper for a few contracts, but has no storage
    changes. `auto` chooses `events` if `CONTRACT_IDS` is set and `STATE_INDEXING` is not. `FACTORY_IDS` and
    `WASM_HASHES` always read `ledgers`, since events do not show deployments."""
    rpc_timeout_secs: float = Field(30, gt=0)
    """How long an RPC server may stay silent before the request fails."""
    page_size: int = Field(1000, ge=1, le=10_000)
    """The number of events to ask for in each `getEvents` request."""
    state_indexing: bool = False
    """Ask for contract state, so that `RPC_METHOD=auto` reads whole ledgers, which always include it."""
    key_indexing: bool = False
    """Another name for `STATE_INDEXING`."""
    balance_key_symbol: str = Field("Balance", pattern=r"^\w{1,32}$")
    """The Symbol in the storage key `[Symbol, holder]` of a token's balances. Changing it makes the tables that use it
    stale."""
    plugins_dir: Path | None = None
    """A folder whose `.py` files are loaded as plugins, unless their names start with `_`."""
    start_ledger: int = Field(0, ge=0, le=LAST_LEDGER)
    """The ledger at which a new follower starts; 0 means the tip. If you lower it later, the added ledgers become a
    gap, which is filled."""
    poll_interval_secs: float | None = Field(None, gt=0)
    """A fixed time between the follower's polls. If it is unset, the follower polls once a second on average, and most
    often when a ledger is due to close."""
    max_catchup_ledgers: int = Field(4000, ge=1)
    """The most ledgers that a follower reads in one step when it is behind. It never skips a ledger."""
    retention_ledgers: int = Field(0, ge=0)
    """The follower keeps at least this many of the newest ledgers, and drops older ones. 0 keeps them all."""
    retention_grace_secs: float = Field(172_800, ge=0)
    """How long retention keeps old ledgers for a webhook subscription that has not yet received them."""
    max_protocol: int | None = Field(None, ge=1)
    """Stop at the first ledger whose protocol is later than this. If it is unset, reading stops only at an unknown XDR
    structure."""
    contract_ids: Annotated[frozenset[str], NoDecode] = frozenset()
    """The contracts to index, separated by commas. If it, `FACTORY_IDS` and `WASM_HASHES` are all empty, every
    contract is indexed."""
    factory_ids: Annotated[frozenset[str], NoDecode] = frozenset()
    """Index these contracts, and each contract that one of them deploys. Separate them by commas."""
    wasm_hashes: Annotated[frozenset[str], NoDecode] = frozenset()
    """Index each contract that runs one of these WASM hashes, separated by commas. `any` is every WASM contract, and
    so leaves out the classic tokens."""
    tables: TextList = ()
    """The only tables to store, separated by commas. Their inputs are read and not stored, so rebuilding them needs a
    source. If it is empty, every table is stored."""
    partition_ledgers: int | None = Field(None, ge=1, le=1_000_000)
    """The number of ledgers in a Dagster partition, 10,000 by default. A database keeps its first value."""
    worker_runs: int = Field(0, ge=0, le=1000)
    """Send this many runs at a time to `lumen-etl worker` processes. With 0, runs stay on this machine."""
    min_free_disk_mb: int = Field(1024, ge=0)
    """Writers pause while the private server's disk has less than this free."""
    api_bind_addr: str = "127.0.0.1:8080"
    """The host and port on which the API listens."""
    api_workers: int | None = Field(None, ge=1, le=64)
    """The number of API processes. By default there is one for each core, up to 4."""
    api_allowed_hosts: TextList = ()
    """The host names that the API and the Dagster UI answer to, besides `localhost` and IP addresses. Set it when a
    proxy passes `Host` on to a server that listens on loopback. If it is unset, a server that listens beyond loopback
    accepts any name."""
    api_max_body_bytes: int = Field(262_144, ge=1)
    """The largest request body that the API accepts. A larger one gets status 413."""
    require_api_key: bool = False
    """Refuse requests that have no API key."""
    rpc_require_api_key: bool = False
    """Refuse requests that have no API key on the routes that use RPC: `/call`, `/simulate` and `/refresh`."""
    anon_rate_limit_per_min: int | None = Field(None, ge=0)
    """Requests a minute for each address that sends no key; 0 is unlimited. If it is unset, the limit is 60, and
    programs on this machine have none."""
    rpc_route_rate_limit_per_min: int | None = Field(None, ge=0)
    """The same limit for the routes that use RPC. If it is unset, the limit is 10, and programs on this machine have
    none."""
    rate_limit_trust_xff: bool = False
    """Take a caller's address from the end of `X-Forwarded-For`. Use it only behind a proxy that sets that header."""
    cors_allowed_origins: TextList = ()
    """The origins whose pages may call the API, separated by commas, or `*` for all."""
    call_cache_ttl_secs: float = Field(5, ge=0)
    """How long an answer of `/call` may be reused."""
    instance_mounts: Annotated[dict[str, str], NoDecode] = Field({}, repr=False)
    """Other Lumen ETL instances to serve under a path prefix, as `name=http://host:port`, separated by commas."""
    graphql_max_depth: int = Field(12, ge=1)
    """The deepest nesting that a GraphQL query may have."""
    graphql_max_complexity: int = Field(1000, ge=1)
    """The greatest cost that a GraphQL query may have. The cost is about the number of rows that it asks for."""
    graphql_introspection_enabled: bool = True
    """Allow GraphQL introspection, and serve GraphiQL."""
    feed_signing_key: str | None = Field(None, min_length=MIN_KEY_CHARS, repr=False)
    """Random text from which the key that signs the feed and dumps is derived. If it is unset, the file `signing.key`
    in `LUMEN_HOME` is used."""
    dump_url: str | None = Field(None, repr=False)
    """Where dumps are written: a path, `s3://` or `gs://`. When it is set, Dagster has the asset `dumps`."""
    webhook_encryption_key: str | None = Field(None, min_length=MIN_KEY_CHARS, repr=False)
    """Random text that encrypts the subscriptions' secrets. If it is unset, the file `webhooks.key` in `LUMEN_HOME` is
    used."""
    webhook_allow_private_targets: bool | Literal["loopback"] = False
    """Allow webhooks to addresses that are not public: `true` for all of them, or `loopback` for this machine only."""
    webhook_max_attempts: int = Field(80, ge=1)
    """How many times a delivery is tried before it counts as failed. The default lasts about a day and a half."""
    webhook_failure_threshold: int = Field(10, ge=1)
    """A subscription is disabled after this many failed deliveries in a row."""
    webhook_connect_timeout_secs: float = Field(5, gt=0)
    """How long a delivery attempt may take to connect."""
    webhook_total_timeout_secs: float = Field(10, gt=0, le=3600)
    """How long a whole delivery attempt may take."""
    webhook_max_concurrent_per_host: int = Field(5, ge=1)
    """The most attempts under way for one subscription, and also for one host. An attempt stops counting for its host
    after a quarter of a second."""
    webhook_max_concurrent_deliveries: int = Field(100, ge=1)
    """The most attempts under way in one dispatcher. An attempt stops counting after a quarter of a second."""
    webhook_batch_size: int = Field(100, ge=1)
    """The most deliveries of one subscription that a dispatcher claims at a time."""
    webhook_tick_secs: float = Field(3, gt=0)
    """How often a dispatcher looks for new rows when no commit has woken it."""
    webhook_secret_grace_secs: int = Field(300, ge=0, le=604_800)
    """How long the old secret also signs deliveries after a rotation, unless the request to rotate gives a time."""
    webhook_delivery_retention_days: float = Field(14, gt=0, le=36_500)
    """How long delivered and failed deliveries are kept."""
    dagster_bind_addr: str = "127.0.0.1:3000"
    """The host and port on which the Dagster UI of `up` and `demo` listens."""
    dagster_home: Path | None = None
    """The folder of your own Dagster instance. If that instance runs Lumen ETL's definitions, commands record their
    runs in it, and `up` starts no Dagster of its own."""
    dagster_key_prefix: str | None = Field(None, pattern=r"^[A-Za-z0-9_/]+$")
    """The `key_prefix` of `build_definitions`, with slashes between its parts, or `/` for none. Commands need it only
    until the instance of `DAGSTER_HOME` has run those definitions. A value that differs from theirs is an error."""
    readyz_lag_threshold: int = Field(100, ge=0)
    """`/readyz` fails when the index is this many ledgers behind the tip."""
    readyz_max_age_secs: int = Field(120, ge=0)
    """`/readyz` fails once nothing has been indexed for this long."""

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Treats a blank value as unset, so that an empty variable can cancel a line of `.env`."""
        stripped = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        return {name: value for name, value in stripped.items() if value != ""}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_ambiguous_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuses a number such as 100.000, which in much of the world means a hundred thousand."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, str) and _THOUSANDS.fullmatch(value) and {int, float} & {kind, *get_args(kind)}:
            raise ValueError(f"{value} is ambiguous; write {value.replace('.', '')} or {float(value):g}")
        return value

    @field_validator("api_allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        return _require_form(hosts, _HOST, "api.example.com")

    @field_validator("cors_allowed_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        return _require_form(origins, _ORIGIN, "https://app.example.com")

    @field_validator("contract_ids", "factory_ids", mode="before")
    @classmethod
    def _parse_contracts(cls, value: Any) -> frozenset[str]:
        contracts = _split_list(value, r"[^\s,;]+")
        for number, contract in enumerate(contracts, 1):
            if not is_contract(contract.upper()):
                # A long value that does not start with C may be a secret key, so the message does not quote it.
                shown = repr(contract) if contract[0] in "Cc" or len(contract) < MIN_KEY_CHARS else f"item {number}"
                raise ValueError(f"{shown} is not a contract address (C…, 56 characters, with its checksum)")
        return frozenset(contract.upper() for contract in contracts)

    @field_validator("wasm_hashes", mode="before")
    @classmethod
    def _parse_wasm_hashes(cls, value: Any) -> frozenset[str]:
        hashes = _split_list(value, r"[^\s,;]+")
        for number, wasm_hash in enumerate(hashes, 1):
            if not is_wasm_choice(wasm_hash.lower()):
                raise ValueError(f"item {number} is neither `any` nor a WASM hash (64 hexadecimal digits)")
        return frozenset(wasm_hash.lower() for wasm_hash in hashes)

    @field_validator("rpc_url", mode="before")
    @classmethod
    def _parse_urls(cls, value: Any) -> tuple[str, ...]:
        urls = _split_list(value)
        for number, url in enumerate(urls, 1):
            if not _URL.fullmatch(url) or re.search(r"""["';|]https?://|["']$""", url):
                # The URL may hold an API key, so the message does not quote it.
                raise ValueError(f"URL {number} is not like https://host/path")
        return urls

    @field_validator("instance_mounts", mode="before")
    @classmethod
    def _parse_mounts(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        mounts = [re.fullmatch(r"\s*([A-Za-z0-9-]+)\s*=\s*(\S+)\s*", part) for part in value.split(",") if part.strip()]
        if not all(mount and _URL.fullmatch(mount[2]) for mount in mounts):
            raise ValueError("write them as `name=http://host:port`, separated by commas")
        return {mount[1]: mount[2].rstrip("/") for mount in mounts if mount}

    @field_validator("rpc_headers", mode="before")
    @classmethod
    def _parse_headers(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        headers = [
            re.fullmatch(r"\s*([\w-]+)\s*:\s*([ -~]*?)\s*", part, re.ASCII) for part in value.split(";") if part.strip()
        ]
        if not all(headers):
            raise ValueError("write them as `Name: value`, separated by semicolons")
        return {header[1]: header[2] for header in headers if header}

    @field_validator("rpc_method", "webhook_allow_private_targets", mode="before")
    @classmethod
    def _to_lower_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("network")
    @classmethod
    def _check_network(cls, value: str | None) -> str | None:
        if value and value.lower() not in PASSPHRASES and " " not in value:
            raise ValueError(f"{value!r} is not {', '.join(PASSPHRASES)} or a network passphrase")
        return value

    @field_validator("api_bind_addr", "dagster_bind_addr")
    @classmethod
    def _check_address(cls, value: str) -> str:
        host_and_port(value)
        return value

    @field_validator("lumen_home", "plugins_dir", "dagster_home")
    @classmethod
    def _resolve_folder(cls, value: Path | None) -> Path | None:
        return value and value.expanduser().resolve()

    def as_environment(self) -> dict[str, str]:
        """Returns each setting by field name, as the text of its variable. Paths are absolute, and unset is blank."""
        texts = {name: _as_text(value) for name, value in self}
        for name in ("lake_url", "extract_url", "extract_out_url", "history_archive_url", "dump_url"):
            if texts[name] and "://" not in texts[name]:
                texts[name] = str(Path(texts[name]).expanduser().resolve())
        texts["instance_mounts"] = ",".join(f"{name}={url}" for name, url in self.instance_mounts.items())
        texts["rpc_headers"] = ";".join(f"{name}: {value}" for name, value in self.rpc_headers.items())
        return texts

    @property
    def selection(self) -> frozenset[str]:
        """The contracts to index, as addresses and selectors such as `wasm:any`. Empty means every contract."""
        return selection_of(self.contract_ids, self.factory_ids, self.wasm_hashes)

    @property
    def reads_whole_ledgers(self) -> bool:
        """Whether RPC is read with `getLedgers`, rather than with `getEvents`."""
        if self.factory_ids or self.wasm_hashes:
            return True
        if self.rpc_method == "auto":
            return not self.contract_ids or self.state_indexing or self.key_indexing
        return self.rpc_method == "ledgers"

    @property
    def names_a_source(self) -> bool:
        return bool(self.extract_url or self.lake_url or self.rpc_url)

    @property
    def chosen_network(self) -> Network | None:
        """The network that NETWORK names, or None if it is unset."""
        return Network.named(self.network) if self.network else None


def _as_text(value: object) -> str:
    if isinstance(value, frozenset):
        return ",".join(sorted(value))
    if isinstance(value, tuple):
        return ",".join(value)
    return "" if value is None else str(value)


def host_and_port(address: str) -> tuple[str, int]:
    """Splits HOST:PORT, removing the brackets of an IPv6 host. Raises ValueError for any other form."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def load_settings(**overrides: str) -> Settings:
    """Reads and checks the settings. A process calls this once, at its entry point, and passes the result on.

    `overrides` are a command's options, by field name. They win over the environment and `.env`, and a blank one
    restores the default. Raises ConfigError, with a line for each wrong setting.
    """
    names = frozenset(map(str.upper, Settings.model_fields))
    try:
        if typos := [*typos_in_file(ENV_FILE, names), *typos_in_environment(names, overrides)]:
            raise ConfigError("\n".join(typos))
        settings = Settings(**overrides)  # type: ignore[arg-type]
    except ValidationError as error:
        problems = (
            f"{str(problem['loc'][0]).upper()}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise ConfigError("\n".join(problems)) from None
    except UnicodeError:
        raise ConfigError(".env is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise ConfigError(f".env cannot be read: {error.strerror}") from None
    if settings.rpc_method == "events" and (settings.state_indexing or settings.key_indexing):
        raise ConfigError("RPC_METHOD=events has no state, which STATE_INDEXING or KEY_INDEXING asks for; unset one")
    return settings
