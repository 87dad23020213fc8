"""Writing files that must never be half there. The daemon uses this only for `serve --init`."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.daemon.errors import KmsError

_LOCK_TIMEOUT = 30.0


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Locks the folder itself: the file is replaced on each write, and a lock file would need an owner."""
    with _opened(folder) as descriptor:
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise KmsError(f"another process keeps {folder} locked; find it with lslocks") from None
                time.sleep(0.01)
        yield


def replace_file(path: Path, data: bytes, *, like: Path) -> None:
    """Replaces `path` whole or not at all, with the owner, mode and ACL of `like`. Hold the folder's lock."""
    model = like.stat()
    with _draft(path, data, (model.st_uid, model.st_gid)) as (draft, descriptor):
        os.fchmod(descriptor, stat.S_IMODE(model.st_mode))
        with contextlib.suppress(OSError):  # Not every file system has attributes.
            for name in os.listxattr(like):
                with contextlib.suppress(OSError):
                    os.setxattr(descriptor, name, os.getxattr(like, name))
        _name(descriptor, draft).replace(path)


def try_replacing(path: Path, size: int) -> None:
    """Raises OSError if `replace_file` would, for lack of rights or of room. Hold the folder's lock."""
    model = path.stat()
    with _draft(path, bytes(size), (model.st_uid, model.st_gid)):
        pass


def write_file(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Makes or replaces a file, whole or not at all, and makes its folder if need be."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _draft(path, data, None) as (draft, descriptor):
        os.fchmod(descriptor, mode)
        _name(descriptor, draft).replace(path)


def create_file(path: Path, data: bytes, *, for_folder_owner: bool = False) -> None:
    """Makes a private file, whole or not at all, or raises FileExistsError. Hold the folder's lock.

    With `for_folder_owner`, root gives the file to whoever owns its folder, such as the daemon's user.
    """
    folder = path.parent.stat()
    owner = (folder.st_uid, folder.st_gid) if for_folder_owner and os.geteuid() == 0 else None
    with _draft(path, data, owner) as (draft, descriptor):
        os.fsync(descriptor)
        try:
            _link(descriptor, path)
        except PermissionError:
            # FAT, as on a USB stick, has no links.
            if os.path.lexists(path):
                raise FileExistsError from None
            draft.rename(path)


def create_with_folder(path: Path, data: bytes) -> None:
    """Makes a private file for its folder's owner, and the folder if it is missing. Raises FileExistsError."""
    # A link to nowhere counts as a file: its volume may not be mounted yet.
    if os.path.lexists(path):
        raise FileExistsError(path)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked_folder(path.parent):
        create_file(path, data, for_folder_owner=True)


def draft_of(path: Path) -> Path:
    """The name of a new file for the moment before it replaces `path`. The next write clears away one that was left."""
    return path.with_name(f".{path.name}.new")


def _name(descriptor: int, draft: Path) -> Path:
    os.fsync(descriptor)
    if not os.fstat(descriptor).st_nlink:
        _link(descriptor, draft)
    return draft


def _link(descriptor: int, path: Path) -> None:
    # Only with a folder's descriptor does Python ask the kernel to follow the link in /proc.
    with _opened(path.parent) as folder:
        os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)


@contextlib.contextmanager
def _draft(path: Path, data: bytes, owner: tuple[int, int] | None) -> Iterator[tuple[Path, int]]:
    """The new file has no name while it is written, so a killed command leaves no copy of a key behind."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        descriptor = os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o600)
    except OSError:  # NFS and FAT have no nameless files.
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            info = os.fstat(descriptor)
            if owner is not None and owner != (info.st_uid, info.st_gid):
                os.fchown(descriptor, *owner)
            file.write(data)
            file.flush()
            yield draft, descriptor
    finally:
        draft.unlink(missing_ok=True)
    with _opened(path.parent) as folder:
        os.fsync(folder)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
