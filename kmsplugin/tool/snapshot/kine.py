"""kine's SQLite file, in which k3s keeps a cluster that has no etcd."""

import contextlib
import os
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kmsplugin.tool.snapshot import sqlite_log
from kmsplugin.tool.snapshot.revisions import BadSnapshot, Leftovers, Write, room_explained, temporary_folder

MAGIC = b"SQLite format 3\0"
# A row also carries the value before it, which counts where that value's own row has been compacted away.
_ROWS = """
    SELECT id, CAST(name AS BLOB), deleted, CAST(value AS BLOB), prev_revision,
           CASE WHEN prev_revision NOT IN (SELECT id FROM kine) THEN CAST(old_value AS BLOB) END
    FROM kine WHERE name NOT LIKE 'gap-%' AND name NOT LIKE 'compact_rev_key%' ORDER BY id DESC
"""


def log_of(path: Path) -> Path:
    """SQLite's write-ahead log, which holds the newest rows."""
    return Path(f"{path.resolve()}-wal")


class KineFile:
    """kine's one table, as a history of writes."""

    kind = "kine's SQLite file"

    def __init__(self, database: sqlite3.Connection, size: int, *, has_log: bool, unfinished: bool) -> None:
        self._database = database
        self.size = size
        self.caveats: tuple[str, ...] = (
            "it has no checksum, so a change to a plaintext or aescbc value would not show",
        )
        self.caveats += (
            () if has_log else ("it has no -wal file beside it; if k3s was running, its last writes are there",)
        )
        if unfinished:
            self.caveats += ("its -wal file ends in an unfinished write, which is left out",)
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'kine' AND type = 'table'").fetchone():
            raise BadSnapshot("is a SQLite database, but not kine's")
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise BadSnapshot("is altered, or was copied while k3s was writing to it")

    def writes(self) -> Iterator[Write]:
        for revision, name, deleted, value, earlier_revision, earlier in self._database.execute(_ROWS):
            if not isinstance(revision, int) or not name:
                raise BadSnapshot("is altered: a row in it cannot be read")
            yield Write(name, None if deleted else value or b"", revision)
            if earlier and isinstance(earlier_revision, int):
                yield Write(name, earlier, earlier_revision)

    def leftovers(self) -> Leftovers:
        pages, size = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("freelist_count", "page_size")
        )
        return Leftovers(pages * size, unidentified=pages * size)


@contextlib.contextmanager
def opened(file: IO[bytes], log: IO[bytes] | None) -> Iterator[KineFile]:
    """SQLite gets a private copy with the log applied.

    It opens files only by name, so it opens this one while empty.
    """
    size = os.fstat(file.fileno()).st_size
    if not (log and os.fstat(log.fileno()).st_size) and size < (whole := declared_size(os.pread(file.fileno(), 32, 0))):
        raise BadSnapshot(f"is cut short: it has {size:,} of {whole:,} bytes")
    with contextlib.ExitStack() as stack:
        try:
            with tempfile.NamedTemporaryFile(dir=temporary_folder()) as named:
                copy = stack.enter_context(Path(named.name).open("r+b"))
                address = f"{Path(named.name).as_uri()}?mode=ro&nolock=1"
                database = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
            with room_explained():
                file.seek(0)
                shutil.copyfileobj(file, copy)
                copy.flush()
                unfinished = sqlite_log.apply(log, copy) if log else False
                os.pwrite(copy.fileno(), b"\1\1", 18)  # Or SQLite would look for a log beside the name that is gone.
            database.execute("PRAGMA trusted_schema = OFF")
            yield KineFile(database, size, has_log=log is not None, unfinished=unfinished)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            foreign = "no such column" in str(error)
            raise BadSnapshot(
                "is a SQLite database, but not kine's" if foreign else "is altered, or cut short"
            ) from None


def declared_size(head: bytes) -> int:
    page_size, pages = struct.unpack(">H10xI", head[16:32].ljust(16, b"\1"))
    return int(pages * (65536 if page_size == 1 else page_size))
