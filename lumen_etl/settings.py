"""Settings, from options, the environment and `.env`, in that order."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lumen_etl.addresses import is_contract
from lumen_etl.errors import ConfigError
from lumen_etl.networks import PASSPHRASES, Network

DEFAULT_PARTITION_LEDGERS = 10_000


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_file=".env", env_file_encoding="utf-8-sig", extra="ignore", frozen=True, use_attribute_docstrings=True
    )

    database_url: str | None = Field(None, repr=False)
    """PostgreSQL 15 or later. Unset, a private server runs in `LUMEN_HOME`."""
    lumen_home: Path = Path(".lumen")
    """The state folder: the private server's data, and logs."""
    network: str | None = None
    """`mainnet`, `testnet`, `futurenet` or a passphrase. Unset, the lake's network, else the one used last."""
    lake_url: str | None = Field(None, repr=False)
    """A SEP-54 data lake: a path, `s3://`, `gs://` or `https://`. Unset, mainnet uses the public lake."""
    lake_credentials: bool = False
    """Sign S3 and GCS requests with the cloud's usual credentials. Otherwise they are anonymous."""
    contract_ids: Annotated[frozenset[str], NoDecode] = frozenset()
    """The contracts to index, separated by commas. Empty is all of them."""
    partition_ledgers: int | None = Field(None, ge=1, le=1_000_000)
    """Ledgers in a Dagster partition: 10,000 unless set. A database keeps its first value."""
    min_free_disk_mb: int = Field(1024, ge=0)
    """Writers pause while the private server's disk has less than this free."""
    api_bind_addr: str = "127.0.0.1:8080"
    """Where the API listens."""
    api_workers: int | None = Field(None, ge=1, le=64)
    """API processes: one for each core, up to 4, unless set."""
    dagster_bind_addr: str = "127.0.0.1:3000"
    """Where the demo's Dagster UI listens."""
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

    @field_validator("contract_ids", mode="before")
    @classmethod
    def _read_contracts(cls, value: Any) -> frozenset[str]:
        contracts = re.findall(r"[^\s,;]+", value if isinstance(value, str) else ",".join(value))
        for contract in contracts:
            if not is_contract(contract.upper()):
                raise ValueError(f"{contract!r} is not a contract address (C…, 56 characters, with its checksum)")
        return frozenset(contract.upper() for contract in contracts)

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

    @field_validator("lumen_home")
    @classmethod
    def _resolve_home(cls, value: Path) -> Path:
        return value.expanduser().resolve()

    @property
    def chosen_network(self) -> Network | None:
        return Network.named(self.network) if self.network else None


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def load_settings(**options: Any) -> Settings:
    """Options that are None were not given."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problems = (
            f"{str(problem['loc'][0]).upper()}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()
        )
        raise ConfigError("\n".join(problems)) from None
    except UnicodeError:
        raise ConfigError(".env is not UTF-8 text; save it again as UTF-8") from None
