"""Objects in a folder, S3, GCS or a web server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import stamina
from obstore.exceptions import BaseError, GenericError
from obstore.store import GCSStore, HTTPStore, LocalStore, ObjectStore, S3Store

from lumen_etl.errors import ConfigError, SourceError
from lumen_etl.redaction import redact

MAX_OBJECT_BYTES = 1 << 30
_PUBLIC_BUCKET, _PUBLIC_REGION = "aws-public-blockchain", "us-east-2"
_ATTEMPTS = 6


class Objects:
    def __init__(self, url: str, *, signed: bool = False, noun: str = "lake", create: bool = False) -> None:
        self._noun = noun
        parts = urlsplit(url) if "://" in url else urlsplit("file:")
        self.is_local = parts.scheme == "file"
        self.can_list = parts.scheme not in ("http", "https") or ".amazonaws.com" in parts.netloc
        self._secrets = [secret for secret in (parts.query, parts.netloc.rpartition("@")[0]) if secret]
        self.name = redact(url, self._secrets).rstrip("/")
        # Retries are around whole downloads, below, so that they also cover a body that is cut short.
        options: dict[str, Any] = {
            "retry_config": {"max_retries": 0},
            "client_options": {
                "allow_http": True,
                "timeout": timedelta(minutes=5),
                "read_timeout": timedelta(seconds=30),
            },
        }
        self._store: ObjectStore
        with self._explained("open"):
            if self.is_local:
                folder = Path(unquote(parts.path) or url).expanduser()
                if create:
                    folder.mkdir(parents=True, exist_ok=True)
                if not folder.is_dir():
                    raise ConfigError(f"the {noun} {url} is not a folder")
                self._store = LocalStore(folder)
            elif parts.scheme == "gs":
                self._store = GCSStore.from_url(url, skip_signature=not signed, **options)
            elif not self.can_list:
                self._store = HTTPStore.from_url(parts._replace(path=parts.path.rstrip("/")).geturl(), **options)
            elif parts.scheme in ("s3", "https"):
                if parts.netloc == _PUBLIC_BUCKET and "AWS_ENDPOINT" not in os.environ:
                    options["region"] = _PUBLIC_REGION
                self._store = S3Store.from_url(url, skip_signature=not signed, **options)
            else:
                raise ConfigError(f"the {noun} {self.name} is not a path, or an s3://, gs:// or https:// URL")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            reason = redact(str(error).split("\n\n")[0], self._secrets)[:500]
            raise SourceError(f"could not {action} the {self._noun} {self.name}: {reason}") from None

    def get(self, key: str) -> memoryview | None:
        """None if there is no such object."""
        with self._explained(f"read {key} from"):
            try:
                return self._download(key)
            except FileNotFoundError:
                return None

    @stamina.retry(on=GenericError, attempts=_ATTEMPTS, timeout=None)
    def _download(self, key: str) -> memoryview:
        result = self._store.get(key)
        if result.meta["size"] > MAX_OBJECT_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_OBJECT_BYTES >> 20} MiB")
        return memoryview(result.bytes())

    def put(self, key: str, content: bytes | Path) -> None:
        """Readers see the old object or the whole new one."""
        with self._explained(f"write {key} to"):
            stamina.retry(on=GenericError, attempts=_ATTEMPTS, timeout=None)(self._store.put)(key, content)

    def delete(self, key: str) -> None:
        with self._explained(f"delete {key} from"):
            stamina.retry(on=GenericError, attempts=_ATTEMPTS)(self._store.delete)(key)

    def list(self, folder: str | None = None) -> list[str]:
        """The keys of the objects and folders directly inside."""
        with self._explained("list"):
            listing = stamina.retry(on=GenericError, attempts=_ATTEMPTS)(self._store.list_with_delimiter)(folder)
        return [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
