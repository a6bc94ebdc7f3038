"""Reads and writes objects (files named by a key) in a local folder, S3 or GCS, and reads them from a web server."""

import fcntl
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import stamina
from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError
from obstore.store import GCSStore, LocalStore, S3Store
from obstore.store import ObjectStore as NativeStore

from lumen_etl.errors import ConfigError, SourceError
from lumen_etl.net.redaction import redact
from lumen_etl.net.web_folder import TransientError, WebFolder

MAX_OBJECT_BYTES = 1 << 30
_PUBLIC_BUCKET, _PUBLIC_REGION = "aws-public-blockchain", "us-east-2"
_PUBLIC_ENDPOINT = f"https://{_PUBLIC_BUCKET}.s3.{_PUBLIC_REGION}.amazonaws.com"
_AMAZON_HOST = re.compile(r"(?:(?P<bucket>.+)\.)?s3(?:\.dualstack)?(?:[.-](?P<region>[a-z0-9-]+))?\.amazonaws\.com")
_ATTEMPTS = 6
_UPDATE_ATTEMPTS = 40
_RANGE_BYTES = 16 << 20
# obstore's retries are off. ObjectStore retries whole downloads, which also covers a body that is cut short.
_CLOUD_OPTIONS: dict[str, Any] = {
    "retry_config": {"max_retries": 0},
    "client_options": {"allow_http": True, "timeout": timedelta(minutes=5), "read_timeout": timedelta(seconds=30)},
}


class ObjectStore:
    """The objects under one path or URL. Failures are raised as SourceError, with the URL's secrets removed."""

    def __init__(self, url: str, *, signed: bool = False, noun: str = "lake", create: bool = False) -> None:
        """Opens the store at `url`, which error messages call "the `noun`".

        `signed` uses the cloud's usual credentials rather than none. `create` makes a missing local folder.
        """
        self._noun = noun
        parts = urlsplit(url) if "://" in url else urlsplit("file:")
        self.is_local = parts.scheme == "file"
        self.can_list = parts.scheme not in ("http", "https") or bool(_AMAZON_HOST.fullmatch(parts.netloc))
        self._secrets = [secret for secret in (parts.query, parts.netloc.rpartition("@")[0]) if secret]
        self.name = redact(url, self._secrets).rstrip("/")
        self._store: NativeStore | WebFolder
        with self._translate_errors("open"):
            if self.is_local:
                folder = Path(unquote(parts.path) or url).expanduser()
                if create:
                    folder.mkdir(parents=True, exist_ok=True)
                if not folder.is_dir():
                    raise ConfigError(f"the {noun} {url} is not a folder")
                self._store, self._folder = LocalStore(folder), folder
            elif parts.scheme == "gs":
                self._store = GCSStore.from_url(url, skip_signature=not signed, **_CLOUD_OPTIONS)
            elif not self.can_list:
                self._store = WebFolder(url)
            elif parts.scheme in ("s3", "http", "https"):
                self._store = _s3_store(parts, signed=signed)
            else:
                raise ConfigError(f"the {noun} {self.name} is not a path, or an s3://, gs:// or https:// URL")

    @property
    def _native_store(self) -> NativeStore:
        """The obstore client, which writing and listing need. A plain web server has none."""
        if isinstance(self._store, WebFolder):
            raise ValueError("a web server can only be read; give a path, or an s3:// or gs:// URL")
        return self._store

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        """Turns a failure in the block into a SourceError that says "could not `action` the lake ..."."""
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            reason = redact(str(error).split("\n\n")[0], self._secrets)[:500]
            raise SourceError(f"could not {action} the {self._noun} {self.name}: {reason}") from None

    def get(self, key: str) -> memoryview | None:
        """Returns the object's bytes, or None if there is no such object."""
        with self._translate_errors(f"read {key} from"):
            try:
                return self._download(key)
            except FileNotFoundError:
                return None

    @stamina.retry(on=(GenericError, TransientError), attempts=_ATTEMPTS, timeout=None)
    def _download(self, key: str) -> memoryview:
        if isinstance(self._store, WebFolder):
            return self._store.get(key, MAX_OBJECT_BYTES)
        if self.is_local:  # obstore would hand each file to another thread and back, twice.
            _check_size(size := self._local_path(key).stat().st_size)
            return memoryview(self._read_local(key, 0, size))
        result = self._store.get(key)
        _check_size(result.meta["size"])
        return memoryview(result.bytes())

    def get_range(self, key: str, start: int, length: int) -> bytes | None:
        """Returns `length` bytes of the object, or fewer if it ends sooner, or None if there is no such object."""
        with self._translate_errors(f"read {key} from"):
            try:
                return self._download_range(key, start, length)
            except FileNotFoundError:
                return None

    @stamina.retry(on=(GenericError, TransientError), attempts=_ATTEMPTS, timeout=None)
    def _download_range(self, key: str, start: int, length: int) -> bytes:
        if self.is_local:  # obstore would call a range beyond the end a failure that is worth retrying.
            return self._read_local(key, start, length)
        return bytes(self._store.get_range(key, start=start, length=length))

    def _read_local(self, key: str, start: int, length: int) -> bytes:
        with self._local_path(key).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def _local_path(self, key: str) -> Path:
        """Returns the file of a key. A key may come from a manifest, so it must not lead out of the folder."""
        if ".." in key.split("/"):
            raise ValueError("that path leaves the folder")
        return self._folder / key.lstrip("/")

    def size(self, key: str) -> int | None:
        """Returns the object's size, 0 if a web server does not tell it, or None if there is no such object."""
        with self._translate_errors(f"read {key} from"):
            try:
                return self._fetch_size(key)
            except FileNotFoundError:
                return None

    @stamina.retry(on=(GenericError, TransientError), attempts=_ATTEMPTS, timeout=None)
    def _fetch_size(self, key: str) -> int:
        return self._store.size(key) if isinstance(self._store, WebFolder) else self._store.head(key)["size"]

    def stream(self, key: str, start: int = 0) -> Iterator[bytes]:
        """Yields the object's bytes from `start` on, in pieces, whatever its size.

        A broken download goes on from where it stopped. It fails only when several attempts in a row bring no byte.
        """
        with self._translate_errors(f"read {key} from"):
            while True:
                piece, rest = self._start_stream(key, start)
                with suppress(GenericError, TransientError):
                    while piece:
                        yield piece
                        start += len(piece)
                        piece = next(rest, b"")
                    return

    @stamina.retry(on=(GenericError, TransientError), attempts=_ATTEMPTS, timeout=None)
    def _start_stream(self, key: str, start: int) -> tuple[bytes, Iterator[bytes]]:
        """Returns the piece at `start`, which is empty at the object's end, and the pieces after it."""
        store = self._store
        if isinstance(store, WebFolder):
            pieces = store.stream(key, start)
        else:
            offsets = range(start, store.head(key)["size"], _RANGE_BYTES)
            pieces = (bytes(store.get_range(key, start=offset, length=_RANGE_BYTES)) for offset in offsets)
        return next(pieces, b""), pieces

    def put(self, key: str, content: bytes | Path) -> None:
        """Stores the bytes or the file atomically: readers see either the old object or the whole new one."""
        with self._translate_errors(f"write {key} to"):
            stamina.retry(on=GenericError, attempts=_ATTEMPTS, timeout=None)(self._native_store.put)(key, content)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replaces the object with `change(its bytes, or None if it is absent)`, and loses no other process's update.

        A folder is locked meanwhile. A cloud gets a conditional write, and `change` is called again if that is refused.
        """
        with self._translate_errors(f"write {key} to"):
            if not self.is_local:
                self._update_if_unchanged(key, change)
                return
            with (self._folder / f".{key}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                old = self.get(key)
                self.put(key, change(None if old is None else bytes(old)))

    @stamina.retry(on=(AlreadyExistsError, PreconditionError), attempts=_UPDATE_ATTEMPTS, timeout=None)
    @stamina.retry(on=GenericError, attempts=_ATTEMPTS, timeout=None)
    def _update_if_unchanged(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        store = self._native_store
        try:
            old = store.get(key)
        except FileNotFoundError:
            store.put(key, change(None), mode="create")
            return
        # S3 compares the entity tag, and GCS the version.
        version: Any = {name: value for name, value in old.meta.items() if name in ("e_tag", "version") and value}
        store.put(key, change(bytes(old.bytes())), mode=version)

    def delete(self, key: str) -> None:
        with self._translate_errors(f"delete {key} from"), suppress(FileNotFoundError):
            stamina.retry(on=GenericError, attempts=_ATTEMPTS)(self._native_store.delete)(key)

    def list(self, folder: str | None = None) -> list[str]:
        """Returns the keys of the objects and folders directly inside `folder`, or at the top if it is None."""
        with self._translate_errors("list"):
            listing = stamina.retry(on=GenericError, attempts=_ATTEMPTS)(self._native_store.list_with_delimiter)(folder)
        return [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]


def _check_size(size: int) -> None:
    if size > MAX_OBJECT_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_OBJECT_BYTES >> 20} MiB")


def _s3_store(url: SplitResult, *, signed: bool) -> S3Store:
    """Returns a client for an `s3://` URL, or for an HTTP URL on amazonaws.com.

    The AWS environment variables describe the operator's own store. So they are overridden for a URL that names its
    endpoint, and for the public lake's bucket.
    """
    bucket, prefix, endpoint, region = url.netloc, unquote(url.path).strip("/"), None, None
    if url.scheme != "s3" and (host := _AMAZON_HOST.fullmatch(url.netloc)):
        bucket, endpoint, region = host["bucket"], f"{url.scheme}://{url.netloc}", host["region"]
        if not bucket:
            bucket, _, prefix = prefix.partition("/")
            endpoint += f"/{bucket}"
    if bucket == _PUBLIC_BUCKET:
        endpoint, region, signed = _PUBLIC_ENDPOINT, _PUBLIC_REGION, False
    options: dict[str, Any] = _CLOUD_OPTIONS | ({"region": region} if region else {})
    if endpoint:
        # The endpoint is given under both names, or AWS_ENDPOINT_URL_S3 would take precedence.
        options |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "virtual_hosted_style_request": True}
    return S3Store(bucket, prefix=prefix or None, skip_signature=not signed, **options)
