"""Who can read the secrets, use the socket, or change what the daemon trusts."""

import stat
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption import document
from kmsplugin.tool.finding import Finding

_PUBLIC = ("ca_file", "cert_file", "client_cert_file", "role_id_file", "module")


def audit_files(config: Config, config_file: Path | None, encryption_config: Path | None) -> Iterator[Finding]:
    secret: dict[Path, bool] = {config_file: False} if config_file else {}
    for backend in config.backend:
        for table in filter(None, (backend, getattr(backend, "auth", None), getattr(backend, "operator_auth", None))):
            secret |= {value: name not in _PUBLIC for name, value in asdict(table).items() if isinstance(value, Path)}
        secret |= dict.fromkeys(getattr(backend, "header_files", {}).values(), True)
    if encryption_config is not None:
        secret[encryption_config] = _holds_keys(encryption_config)
    findings = [finding for path, private in secret.items() for finding in _check(path, private)]
    yield from findings or [Finding("proven", "files", "no secret is open to other users")]


def _check(path: Path, private: bool) -> Iterator[Finding]:
    try:
        mode, folder = path.stat().st_mode, path.resolve().parent
        folder_mode = folder.stat().st_mode
    except OSError:
        return  # Whatever reads the file reports that.
    # The owner and the group are left alone: systemd's credentials belong to root, and are shared by ACL.
    if mode & stat.S_IWOTH:
        yield Finding("failed", "files", f"every user can change {path}", f"chmod o-rwx {path}")
    elif private and mode & stat.S_IROTH:
        fix = f"chmod o-rwx {path}; replace the secret if others may have read it"
        yield Finding("warning", "files", f"{path} is world-readable", fix)
    if folder_mode & stat.S_IWOTH and not folder_mode & stat.S_ISVTX:
        yield Finding("failed", "files", f"every user can replace {path}", f"chmod o-w {folder}")


def _holds_keys(path: Path) -> bool:
    try:
        return document.holds_keys(document.read(path))
    except ConfigError:
        return True  # There is no telling.


def audit_socket(address: SocketAddress) -> Iterator[Finding]:
    if address.abstract:
        message = "an abstract socket has no permissions, so any process on the host's network can decrypt"
        yield Finding("warning", "socket", message, "set `socket` to a path")
        return
    path = Path(address.name)
    try:
        folder_mode = path.parent.stat().st_mode
        if folder_mode & stat.S_IWOTH:
            message = f"every user can make files in {path.parent}, and so pose as the daemon while it is down"
            yield Finding("warning", "socket", message, "put the socket in a folder of its own")
        mode = path.lstat().st_mode
    except OSError:
        return
    if not stat.S_ISSOCK(mode):
        yield Finding("failed", "socket", f"{path} is not a socket", "move it away, or choose another path")
    elif mode & stat.S_IWOTH:
        yield Finding("failed", "socket", f"every user can decrypt through {path}", "restart the daemon")
