"""Loads the server's signing key and its encryption key when a request first needs them.

They are not loaded at startup because loading can create a key file, and a server that never signs anything must be
able to run without a writable LUMEN_HOME.
"""

from nacl.secret import SecretBox

from lumen_api.database_access import DatabaseAccess
from lumen_etl.config.settings import Settings
from lumen_etl.formats.signatures import Signer
from lumen_etl.store.access import server_keys


class ServerKeys:
    """Keeps each of the server's keys once it has been loaded."""

    def __init__(self, settings: Settings, db: DatabaseAccess) -> None:
        self._settings, self._db = settings, db
        self._signer: Signer | None = None
        self._webhook_box: SecretBox | None = None

    def load_signer(self) -> Signer:
        """Returns the signer of feed pages. The first call also lists its public key in the database."""
        if self._signer is None:
            self._signer = self._db.write(server_keys.signer, self._settings)
        return self._signer

    def load_webhook_box(self) -> SecretBox:
        """Returns the cipher with which webhook secrets are encrypted in the database."""
        if self._webhook_box is None:
            self._webhook_box = server_keys.webhook_box(self._settings)
        return self._webhook_box
