"""The server's own keys. They stay out of the database, so that a copy of it gives none away."""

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
    """Its public key is listed in the database, so that every server can vouch for what any machine signs."""
    made = Signer(_key(settings.feed_signing_key, settings.lumen_home / "signing.key", "FEED_SIGNING_KEY"))
    connection.execute("insert into lumen.signing_keys values (%s) on conflict do nothing", [made.public_key])
    return made


def public_keys(connection: Connection) -> list[str]:
    return [key for (key,) in connection.execute("select public_key from lumen.signing_keys order by first_used_at")]


def webhook_box(settings: Settings) -> SecretBox:
    path = settings.lumen_home / "webhooks.key"
    return SecretBox(_key(settings.webhook_encryption_key, path, "WEBHOOK_ENCRYPTION_KEY"))


def _key(given: str | None, path: Path, setting: str) -> bytes:
    try:
        if not given and not path.exists():
            _create(path)
        text = given or path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot use {path} ({error}); set {setting}, or another LUMEN_HOME") from None
    if len(text) < MIN_KEY_CHARS:
        raise ConfigError(f"{path} holds no key of {MIN_KEY_CHARS} or more characters; restore it, or set {setting}")
    return hashlib.sha256(text.encode()).digest()


def _create(path: Path) -> None:
    """Of several processes that start together one wins, and none sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
