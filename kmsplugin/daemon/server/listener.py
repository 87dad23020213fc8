"""The socket's life. grpcio would take over a live socket in silence, and never says why a bind failed."""

import contextlib
import fcntl
import grp
import os
import socket
import stat
from collections.abc import Callable
from pathlib import Path
from typing import IO, Self

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.server.logs import log


class Listener:
    """Holds the socket's name from before the bind until after the stop, and touches only files that it made."""

    def __init__(self, address: SocketAddress, group: str | int | None) -> None:
        self.address = address
        self._group = _group_id(group)
        self._path = Path(address.name)
        self._lock_path = Path(f"{address.name}.lock")
        self._lock: IO[str] | None = None
        self._socket: os.stat_result | None = None

    def __enter__(self) -> Self:
        try:
            self.claim()
        except KmsError:
            self._unlock()
            raise
        if self.address.abstract:
            message = "an abstract socket has no permissions: any process in this network namespace can decrypt"
            log.warning(message, extra={"event": "socket"})
        return self

    def __exit__(self, *_: object) -> None:
        self.remove_socket()
        self._unlock()

    def claim(self) -> None:
        """Makes the name free for a bind, unless another process is serving on it."""
        try:
            if self.address.abstract:
                return self._refuse_if_live()
            self._path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            self._take_lock()
            self._clear()
        except OSError as error:
            place = error.filename or self.address
            raise KmsError(f"cannot use socket {self.address}: {error.strerror} at {place}") from None

    def bind(self, add_port: Callable[[str], int]) -> None:
        if self.address.abstract:
            return self._bind_at(self.address, add_port)
        # When gRPC stops, it removes whatever socket then has the name that it bound. So it binds under another name
        # of the same length, and the real one is a link that is made once the mode and group are right.
        draft = self._path.with_name(("_" if self._path.name.startswith("~") else "~") + self._path.name[1:])
        try:
            self._bind_at(SocketAddress(str(draft)), add_port)
            self._share(draft)
            self._socket = draft.lstat()
            os.link(draft, self._path)
        except OSError as error:
            raise KmsError(f"cannot bind {self.address}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                if draft.is_socket():
                    draft.unlink()

    def bound(self) -> bool:
        """Whether the name still leads to this daemon."""
        return self.address.abstract or _is_file(self._path, self._socket)

    def remove_socket(self) -> None:
        if _is_file(self._path, self._socket):
            self._path.unlink(missing_ok=True)
        self._socket = None

    def _bind_at(self, address: SocketAddress, add_port: Callable[[str], int]) -> None:
        # Connections are accepted from the bind on, so the mode must be right from the start.
        umask = os.umask(0o177)
        try:
            add_port(address.target)
        except RuntimeError:
            raise KmsError(f"cannot bind {self.address}; is its folder writable, and able to hold sockets?") from None
        finally:
            os.umask(umask)

    def _share(self, path: Path) -> None:
        if self._group is not None:
            try:
                if path.lstat().st_gid != self._group:  # The systemd unit forbids chown.
                    os.chown(path, -1, self._group, follow_symlinks=False)
                path.chmod(0o660)
            except OSError as error:
                raise ConfigError(f"socket_group: {error.strerror}; add the daemon's user to that group") from None

    def _take_lock(self) -> None:
        # The file may have been removed, by its last holder or along with the socket.
        while self._lock is None or not _is_file(self._lock_path, os.fstat(self._lock.fileno())):
            self._unlock()
            file = os.fdopen(os.open(self._lock_path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                raise KmsError(f"another kmsplugin is serving on {self.address}") from None
            self._lock = file

    def _unlock(self) -> None:
        if self._lock is not None:
            if _is_file(self._lock_path, os.fstat(self._lock.fileno())):
                self._lock_path.unlink(missing_ok=True)
            self._lock.close()
            self._lock = None

    def _clear(self) -> None:
        try:
            mode = self._path.lstat().st_mode
        except FileNotFoundError:
            return
        if not stat.S_ISSOCK(mode):
            raise KmsError(f"{self.address} exists and is not a socket; move it away, or choose another path")
        self._refuse_if_live()
        self._path.unlink()

    def _refuse_if_live(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            try:
                probe.connect(self.address.raw)
            except (ConnectionRefusedError, FileNotFoundError):
                return
            except BlockingIOError:
                pass  # A full backlog belongs to a live server.
        raise KmsError(f"another process is serving on {self.address}; stop it first")


def _is_file(path: Path, known: os.stat_result | None) -> bool:
    try:
        return known is not None and os.path.samestat(path.lstat(), known)
    except OSError:
        return False


def _group_id(group: str | int | None) -> int | None:
    if not isinstance(group, str):
        return group
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"socket_group: there is no group named {group}") from None
