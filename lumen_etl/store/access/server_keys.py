"""Loads the server's signing and encryption keys, from settings or from files in LUMEN_HOME.

The keys stay out of the database, so that a copy of the database reveals none of them.
"""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from nacl.secret import SecretBox

from lumen_etl.config.settings import MIN_KEY_CHARS, Settings
from lumen_etl.errors import ConfigError
from lumen_etl.formats.signatures import Signer
from lumen_etl.store.postgres.database import Connection


def signer(connection: Connection, settings: Settings) -> Signer:
    """Returns the signer for this machine's key, and lists its public key in the database.

    Every API server can then tell clients to trust what any machine signs.
    """
    made = Signer(_load_key(settings.feed_signing_key, settings.lumen_home / "signing.key", "FEED_SIGNING_KEY"))
    connection.execute("insert into lumen.signing_keys values (%s) on conflict do nothing", [made.public_key])
    return made


def public_keys(connection: Connection) -> list[str]:
    """Returns the public signing keys that clients should trust, oldest first."""
    return [key for (key,) in connection.execute("select public_key from lumen.signing_keys order by first_used_at")]


def webhook_box(settings: Settings) -> SecretBox:
    """Returns the cipher that encrypts webhooks' secrets in the database."""
    path = settings.lumen_home / "webhooks.key"
    return SecretBox(_load_key(settings.webhook_encryption_key, path, "WEBHOOK_ENCRYPTION_KEY"))


def _load_key(given: str | None, path: Path, setting: str) -> bytes:
    """Derives a 32-byte key from the text `given`, or else from the file at `path`, which is created if it is missing.

    `setting` is the name that error messages give for `given`.
    """
    try:
        if not given and not path.exists():
            _create_key_file(path)
        text = given or path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot use {path} ({error}); set {setting}, or another LUMEN_HOME") from None
    if len(text) < MIN_KEY_CHARS:
        raise ConfigError(f"{path} holds no key of {MIN_KEY_CHARS} or more characters; restore it, or set {setting}")
    return hashlib.sha256(text.encode()).digest()


def _create_key_file(path: Path) -> None:
    """Writes a new random key file, unless another process does so first.

    The file is linked into place when it is complete, so that no process reads half of it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
