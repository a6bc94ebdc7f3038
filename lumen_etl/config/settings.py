"""Settings, from options, the environment and `.env`, in that order."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lumen_etl.chain.addresses import is_contract
from lumen_etl.chain.networks import PASSPHRASES, Network
from lumen_etl.chain.ranges import LAST_LEDGER
from lumen_etl.config.typos import slips_in_environment, slips_in_file
from lumen_etl.errors import ConfigError

DEFAULT_PARTITION_LEDGERS = 10_000
MIN_KEY_CHARS = 32
_URL = re.compile(r"https?://([^/@]*@)?([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?([/?].*)?", re.IGNORECASE)
_HOST = r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?"
_ORIGIN = rf"\*|null|[a-z][a-z0-9+.-]*://{_HOST}/?"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d\d0")
ENV_FILE = Path(".env")


def _words(value: Any, word: str = r"[^\s,]+") -> tuple[str, ...]:
    text = value if isinstance(value, str) else ",".join(value)
    if not (words := tuple(re.findall(word, text))) and text:
        raise ValueError("the list has separators but no items")
    return words


def _require_form(items: tuple[str, ...], pattern: str, example: str) -> tuple[str, ...]:
    for number, item in enumerate(items, 1):
        if not re.fullmatch(pattern, item, re.IGNORECASE):
            raise ValueError(f"item {number} is not like {example}; separate items with commas, without quotes")
    return items


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_words)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_file=ENV_FILE, env_file_encoding="utf-8-sig", extra="ignore", frozen=True, allow_inf_nan=False
    )

    database_url: str | None = Field(None, repr=False)
    """PostgreSQL 15 or later. Unset, a private server runs in `LUMEN_HOME`."""
    database_schema: str | None = Field(None, pattern=r"^[a-z_][a-z0-9_]{0,62}$")
    """The schema that holds the views. The database remembers it, starting with `public`. A new value moves them."""
    lumen_home: Path = Path(".lumen")
    """The state folder: the private server's data, and logs."""
    network: str | None = None
    """`mainnet`, `testnet`, `futurenet` or a passphrase. Unset, the lake's network, else the one used last."""
    lake_url: str | None = Field(None, repr=False)
    """A SEP-54 data lake: a path, `s3://`, `gs://` or `https://`. Unset, mainnet and testnet use the public one."""
    lake_credentials: bool = False
    """Sign S3 and GCS requests with the cloud's usual credentials. Otherwise they are anonymous."""
    rpc_url: Annotated[tuple[str, ...], NoDecode] = Field((), repr=False)
    """Stellar RPC servers, separated by commas; a failing one gives way to the next. Unset, `up` and `follow` use
    the network's public ones, and so does `backfill` when it has no lake."""
    rpc_headers: Annotated[dict[str, str], NoDecode] = Field({}, repr=False)
    """Headers for every RPC server, as `Name: value`, separated by semicolons."""
    rpc_method: Literal["auto", "ledgers", "events"] = "auto"
    """`ledgers` reads everything. `events` is far cheaper for a few contracts, but has no storage changes. `auto`
    is `events` if `CONTRACT_IDS` is set and state is not asked for."""
    rpc_timeout_secs: float = Field(30, gt=0)
    """How long an RPC server may stay silent."""
    page_size: int = Field(1000, ge=1, le=10_000)
    """Events in a `getEvents` page."""
    state_indexing: bool = False
    """Ask for contract state, so that `auto` reads whole ledgers. Whole ledgers always include it."""
    key_indexing: bool = False
    """The same as `STATE_INDEXING`."""
    balance_key_symbol: str = Field("Balance", pattern=r"^\w{1,32}$")
    """The Symbol in the key `[Symbol, holder]` of a token's balances. A change makes the tables that use it stale."""
    plugins_dir: Path | None = None
    """A folder whose `.py` files are loaded as plugins, unless their names start with `_`."""
    start_ledger: int = Field(0, ge=0, le=LAST_LEDGER)
    """Where a new follower starts; 0 is the tip. Lowered later, the difference becomes a gap to fill."""
    poll_interval_secs: float | None = Field(None, gt=0)
    """A fixed time between the follower's polls. Unset, it polls once a second on average, most of all around the
    expected close."""
    max_catchup_ledgers: int = Field(4000, ge=1)
    """The most ledgers in one step of a follower that is behind. None is ever skipped."""
    retention_ledgers: int = Field(0, ge=0)
    """The follower keeps at least this many ledgers and drops older ones. 0 keeps all."""
    retention_grace_secs: float = Field(172_800, ge=0)
    """How long retention waits for a webhook subscription that has not yet had the ledgers it would drop."""
    max_protocol: int | None = Field(None, ge=1)
    """Stop at the first ledger of a later protocol. Unset, reading stops only at a structure that is not known."""
    contract_ids: Annotated[frozenset[str], NoDecode] = frozenset()
    """The contracts to index, separated by commas. Empty is all of them."""
    partition_ledgers: int | None = Field(None, ge=1, le=1_000_000)
    """Ledgers in a Dagster partition: 10,000 unless set. A database keeps its first value."""
    worker_runs: int = Field(0, ge=0, le=1000)
    """Send this many runs at a time to `lumen-etl worker` processes. With 0, runs stay on this machine."""
    min_free_disk_mb: int = Field(1024, ge=0)
    """Writers pause while the private server's disk has less than this free."""
    api_bind_addr: str = "127.0.0.1:8080"
    """Where the API listens."""
    api_workers: int | None = Field(None, ge=1, le=64)
    """API processes: one for each core, up to 4, unless set."""
    api_allowed_hosts: Words = ()
    """Host names that the API and the Dagster UI answer to, besides loopback's own. Needed behind a proxy that
    passes `Host` on to a server bound to loopback. Bound wider and with none set, any name is accepted."""
    api_max_body_bytes: int = Field(262_144, ge=1)
    """A larger request body gets 413."""
    require_api_key: bool = False
    """Refuse callers without a key."""
    rpc_require_api_key: bool = False
    """Refuse them on the routes that use RPC: `/call`, `/simulate` and `/refresh`."""
    anon_rate_limit_per_min: int | None = Field(None, ge=0)
    """Requests for each address without a key; 0 is unlimited. Unset, 60, and unlimited for local programs."""
    rpc_route_rate_limit_per_min: int | None = Field(None, ge=0)
    """The same for the routes that use RPC. Unset, 10, and unlimited for local programs."""
    rate_limit_trust_xff: bool = False
    """Take a caller's address from the end of `X-Forwarded-For`. Only behind a proxy that sets it."""
    cors_allowed_origins: Words = ()
    """Origins whose pages may call the API, separated by commas, or `*`."""
    call_cache_ttl_secs: float = Field(5, ge=0)
    """The longest that an answer of `/call` is reused."""
    instance_mounts: Annotated[dict[str, str], NoDecode] = Field({}, repr=False)
    """Other instances to serve under a prefix, as `name=http://host:port`, separated by commas."""
    graphql_max_depth: int = Field(12, ge=1)
    """The deepest nesting of a GraphQL query."""
    graphql_max_complexity: int = Field(1000, ge=1)
    """Its greatest cost: about the number of rows that it asks for."""
    graphql_introspection_enabled: bool = True
    """Allow introspection, and serve GraphiQL."""
    feed_signing_key: str | None = Field(None, min_length=MIN_KEY_CHARS, repr=False)
    """Random text from which the key that signs the feed and dumps derives. Unset, `signing.key` in `LUMEN_HOME`."""
    dump_url: str | None = Field(None, repr=False)
    """Where dumps go: a path, `s3://` or `gs://`. Once it is set, Dagster has the asset `dumps`."""
    webhook_encryption_key: str | None = Field(None, min_length=MIN_KEY_CHARS, repr=False)
    """Random text that encrypts subscriptions' secrets. Unset, `webhooks.key` in `LUMEN_HOME`."""
    webhook_allow_private_targets: bool | Literal["loopback"] = False
    """Send to addresses that are not public: `true`, or `loopback` for those alone."""
    webhook_max_attempts: int = Field(80, ge=1)
    """Tries before a delivery has failed. The default lasts about a day and a half."""
    webhook_failure_threshold: int = Field(10, ge=1)
    """Failed deliveries in a row that disable a subscription."""
    webhook_connect_timeout_secs: float = Field(5, gt=0)
    """For an attempt to connect."""
    webhook_total_timeout_secs: float = Field(10, gt=0, le=3600)
    """For a whole attempt."""
    webhook_max_concurrent_per_host: int = Field(5, ge=1)
    """Attempts under way for one subscription, and prompt ones for one host."""
    webhook_max_concurrent_deliveries: int = Field(100, ge=1)
    """Prompt attempts under way in a dispatcher. One that takes over a quarter of a second no longer counts."""
    webhook_batch_size: int = Field(100, ge=1)
    """The most deliveries of one subscription that a dispatcher holds."""
    webhook_tick_secs: float = Field(3, gt=0)
    """How often a dispatcher looks for new rows when no commit has woken it."""
    webhook_secret_grace_secs: int = Field(300, ge=0, le=604_800)
    """How long a rotated secret still signs, unless the request says."""
    webhook_delivery_retention_days: float = Field(14, gt=0, le=36_500)
    """How long delivered and failed deliveries are kept."""
    dagster_bind_addr: str = "127.0.0.1:3000"
    """Where the Dagster UI of `up` and `demo` listens."""
    readyz_lag_threshold: int = Field(100, ge=0)
    """`/readyz` fails at this many ledgers behind the tip."""
    readyz_max_age_secs: int = Field(120, ge=0)
    """`/readyz` fails once nothing has been indexed for this long."""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Blank means unset, so an empty variable can cancel a line of `.env`."""
        stripped = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        return {name: value for name, value in stripped.items() if value != ""}

    @field_validator("*", mode="before")
    @classmethod
    def _check_number(cls, value: Any, info: ValidationInfo) -> Any:
        """In much of the world, 100.000 is a hundred thousand."""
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

    @field_validator("contract_ids", mode="before")
    @classmethod
    def _read_contracts(cls, value: Any) -> frozenset[str]:
        contracts = _words(value, r"[^\s,;]+")
        for number, contract in enumerate(contracts, 1):
            if not is_contract(contract.upper()):
                # Something else that was pasted here can be a secret key.
                shown = repr(contract) if contract[0] in "Cc" or len(contract) < MIN_KEY_CHARS else f"item {number}"
                raise ValueError(f"{shown} is not a contract address (C…, 56 characters, with its checksum)")
        return frozenset(contract.upper() for contract in contracts)

    @field_validator("rpc_url", mode="before")
    @classmethod
    def _read_urls(cls, value: Any) -> tuple[str, ...]:
        urls = _words(value)
        for number, url in enumerate(urls, 1):
            if not _URL.fullmatch(url) or re.search(r"""["';|]https?://|["']$""", url):
                raise ValueError(f"URL {number} is not like https://host/path")  # It may hold a key, so is not shown.
        return urls

    @field_validator("instance_mounts", mode="before")
    @classmethod
    def _read_mounts(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        mounts = [re.fullmatch(r"\s*([A-Za-z0-9-]+)\s*=\s*(\S+)\s*", part) for part in value.split(",") if part.strip()]
        if not all(mount and _URL.fullmatch(mount[2]) for mount in mounts):
            raise ValueError("write them as `name=http://host:port`, separated by commas")
        return {mount[1]: mount[2].rstrip("/") for mount in mounts if mount}

    @field_validator("rpc_headers", mode="before")
    @classmethod
    def _read_headers(cls, value: Any) -> Any:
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
    def _lower(cls, value: Any) -> Any:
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

    @field_validator("lumen_home", "plugins_dir")
    @classmethod
    def _resolve_folder(cls, value: Path | None) -> Path | None:
        return value and value.expanduser().resolve()

    def as_environment(self) -> dict[str, str]:
        """The variables that give these settings in any folder."""
        spelled = {name: _as_text(value) for name, value in self}
        for name in ("lake_url", "dump_url"):
            if spelled[name] and "://" not in spelled[name]:
                spelled[name] = str(Path(spelled[name]).expanduser().resolve())
        spelled["instance_mounts"] = ",".join(f"{name}={url}" for name, url in self.instance_mounts.items())
        spelled["rpc_headers"] = ";".join(f"{name}: {value}" for name, value in self.rpc_headers.items())
        return spelled

    @property
    def reads_whole_ledgers(self) -> bool:
        """Whether RPC is read with `getLedgers`."""
        if self.rpc_method == "auto":
            return not self.contract_ids or self.state_indexing or self.key_indexing
        return self.rpc_method == "ledgers"

    @property
    def chosen_network(self) -> Network | None:
        return Network.named(self.network) if self.network else None


def _as_text(value: object) -> str:
    if isinstance(value, frozenset):
        return ",".join(sorted(value))
    if isinstance(value, tuple):
        return ",".join(value)
    return "" if value is None else str(value)


def host_and_port(address: str) -> tuple[str, int]:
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
        if slips := [*slips_in_file(ENV_FILE, names), *slips_in_environment(names, overrides)]:
            raise ConfigError("\n".join(slips))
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
