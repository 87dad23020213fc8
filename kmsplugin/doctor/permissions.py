"""Who can read the secrets, and who can change what the daemon trusts."""

import stat
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict

from kmsplugin.cluster.encryption import document
from kmsplugin.config.schema import Config
from kmsplugin.core.errors import ConfigError
from kmsplugin.core.keyadmin import Finding

_PUBLIC = ("ca_file", "cert_file", "module")


def check_files(config: Config, config_file: Path | None, encryption_config: Path | None) -> Iterator[Finding]:
    secret: dict[Path, bool] = {config_file: False} if config_file else {}
    for backend in config.backend:
        for table in filter(None, (backend, getattr(backend, "auth", None), getattr(backend, "operator_auth", None))):
            secret |= {value: name not in _PUBLIC for name, value in asdict(table).items() if isinstance(value, Path)}
    if encryption_config is not None:
        secret[encryption_config] = _holds_keys(encryption_config)
    findings = [finding for path, private in secret.items() for finding in _check(path, private)]
    yield from findings or [Finding("ok", "files", "no secret is open to other users")]


def _check(path: Path, private: bool) -> Iterator[Finding]:
    try:
        mode, folder = path.stat().st_mode, path.resolve().parent
        folder_mode = folder.stat().st_mode
    except OSError:
        return  # Whatever reads the file reports that.
    # The owner and the group are left alone: systemd's credentials belong to root, and are shared by ACL.
    if mode & stat.S_IWOTH:
        yield Finding("failure", "files", f"every user can change {path}", f"chmod o-rwx {path}")
    elif private and mode & stat.S_IROTH:
        mend = f"chmod o-rwx {path}; replace the secret if others may have read it"
        yield Finding("warning", "files", f"{path} is world-readable", mend)
    if folder_mode & stat.S_IWOTH and not folder_mode & stat.S_ISVTX:
        yield Finding("failure", "files", f"every user can replace {path}", f"chmod o-w {folder}")


def _holds_keys(path: Path) -> bool:
    try:
        return document.holds_keys(document.read(path))
    except ConfigError:
        return True  # There is no telling.
