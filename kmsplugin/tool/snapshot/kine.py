"""kine's SQLite file, in which k3s keeps a cluster that has no etcd."""

import contextlib
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.tool.snapshot.revisions import BadSnapshot, Leftovers, Write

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

    def __init__(self, database: sqlite3.Connection, size: int, *, has_log: bool) -> None:
        self._database = database
        self.size = size
        self.caveats: tuple[str, ...] = (
            "it has no checksum, so a change to a plaintext or aescbc value would not show",
        )
        self.caveats += (
            () if has_log else ("it has no -wal file beside it; if k3s was running, its last writes are there",)
        )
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
        return Leftovers(pages * size)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[KineFile]:
    log, size = log_of(path), path.stat().st_size
    has_log = log.exists()
    with contextlib.ExitStack() as stack:
        if has_log and log.stat().st_size:
            # SQLite cannot read a log without writing beside it, so it gets a private copy of both files.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "state.db")
            shutil.copyfile(path, copy)
            shutil.copyfile(log, log_of(copy))
            address = copy.as_uri()
        else:
            _refuse_if_cut(path, size)
            address = f"{path.resolve().as_uri()}?immutable=1"
        try:
            database = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
            database.execute("PRAGMA trusted_schema = OFF")
            yield KineFile(database, size, has_log=has_log)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            foreign = "no such column" in str(error)
            raise BadSnapshot(
                "is a SQLite database, but not kine's" if foreign else "is altered, or cut short"
            ) from None


def _refuse_if_cut(path: Path, size: int) -> None:
    with path.open("rb") as file:
        page_size, pages = struct.unpack(">H10xI", file.read(32)[16:].ljust(16, b"\xff"))
    if size < (whole := pages * (65536 if page_size == 1 else page_size)):
        raise BadSnapshot(f"is cut short: it has {size:,} of {whole:,} bytes")
