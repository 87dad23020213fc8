"""Keys that `kmsplugin migrate` lends to the daemon, to decrypt with. They are never on a disk."""

from collections.abc import Iterable
from pathlib import Path

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.backends.local.backend import LocalBackend
from kmsplugin.daemon.backends.local.sealed import Opened
from kmsplugin.daemon.backends.recovery import RecoveryBackend
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.errors import BadCiphertext
from kmsplugin.daemon.formats.recovery import SECRET_SIZE, PrivateKey


class LentKeyring(LocalBackend):
    """A keyring that has no file."""

    def __init__(self, text: str) -> None:
        super().__init__(Path("that was lent"))
        self._lent = Opened(keyring.decode(text.encode(), self._path))

    def _read(self) -> Opened:
        return self._lent


def lent_backends(keyrings: Iterable[str], recovery_keys: list[PrivateKey]) -> list[Backend]:
    if any(len(key.secret) != SECRET_SIZE for key in recovery_keys):
        raise BadCiphertext(f"a recovery key has {SECRET_SIZE} bytes")
    return [*map(LentKeyring, keyrings), *map(RecoveryBackend, recovery_keys)]
