"""The zip that k3s and RKE2 put a snapshot in."""

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from kmsplugin.tool.snapshot import bolt
from kmsplugin.tool.snapshot.revisions import BadSnapshot

MAGIC = b"PK\x03\x04"
MAX_UNPACKED = 16 << 30  # Twice the most that etcd advises for its database.
_HEAD = 128 << 10


@contextlib.contextmanager
def unpacked(file: BinaryIO) -> Iterator[BinaryIO]:
    """Its one member, in a temporary file that has no name and so goes with the process."""
    with tempfile.TemporaryFile() as inner:
        try:
            _unpack(zipfile.ZipFile(file), inner)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            cut = isinstance(error, EOFError) or "not a zip file" in str(error)
            raise BadSnapshot("is a zip that is cut short" if cut else "is a zip that has been altered") from None
        except (RuntimeError, NotImplementedError):
            raise BadSnapshot("is a zip with a password, or of an unknown kind; unpack it first") from None
        yield inner


def _unpack(archive: zipfile.ZipFile, inner: BinaryIO) -> None:
    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) != 1:
        raise BadSnapshot(f"is a zip of {len(members)} files, and k3s's has one; unpack it, and name the snapshot")
    # zipfile stops at the size that a member declares, so that size is a true bound.
    size = members[0].file_size
    if size > MAX_UNPACKED:
        raise BadSnapshot(f"would unpack to more than the limit of {MAX_UNPACKED >> 30} GiB")
    if members[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotImplementedError
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise BadSnapshot(
            f"needs {size >> 20:,} MiB in {tempfile.gettempdir()} to unpack; set TMPDIR to a larger folder"
        )
    with archive.open(members[0]) as member:
        inner.write(member.read(_HEAD))
        inner.flush()
        if not bolt.is_bolt(inner):
            raise BadSnapshot("is a zip, but not of an etcd snapshot")
        shutil.copyfileobj(member, inner, 1 << 20)
    inner.flush()
