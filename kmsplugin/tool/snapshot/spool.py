"""Keeps chosen values of a backup out of memory until they are printed, in another order than the backup's."""

import itertools
import sqlite3
import tempfile
from collections.abc import Iterator

from kmsplugin.tool.etcd.resources import ObjectName, Resource
from kmsplugin.tool.snapshot.revisions import Write, no_room, temporary_folder

_IN_MEMORY = 8 << 20
_ROW_SIZE = 200  # About what a row takes beside its value.


class Spool:
    """Values as the backup stores them, so still encrypted. Past a few megabytes they go to a file with no name."""

    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:")
        self._database.execute("CREATE TABLE writes (resource TEXT, name TEXT, key BLOB, value BLOB)")
        self._database.execute("CREATE INDEX by_key ON writes (resource, key)")
        self._size, self._is_on_disk = 0, False

    def add(self, name: ObjectName, write: Write) -> None:
        self._size += len(write.value or b"") + _ROW_SIZE
        try:
            if self._size > _IN_MEMORY and not self._is_on_disk:
                self._move_to_disk()
            row = str(name.resource), name.name, write.key, write.value
            self._database.execute("INSERT INTO writes VALUES (?, ?, ?, ?)", row)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
                raise
            raise no_room() from None

    def histories(self, resource: Resource, name: str) -> Iterator[tuple[bytes, Iterator[bytes | None]]]:
        """Each key in order, with its values in the order in which they were added. An empty name stands for all."""
        rows = self._database.execute(
            "SELECT key, value FROM writes WHERE resource = ? AND ? IN ('', name) ORDER BY key, rowid",
            (str(resource), name),
        )
        for key, group in itertools.groupby(rows, lambda row: row[0]):
            yield key, (value for _, value in group)

    def close(self) -> None:
        self._database.close()

    def _move_to_disk(self) -> None:
        in_memory = self._database
        with tempfile.NamedTemporaryFile(dir=temporary_folder()) as file:
            self._database, self._is_on_disk = sqlite3.connect(file.name, isolation_level=None), True
            # With no journal, SQLite goes on writing to a file whose name has been removed.
            for setting in ("journal_mode = OFF", "synchronous = OFF", "locking_mode = EXCLUSIVE"):
                self._database.execute(f"PRAGMA {setting}")
        in_memory.commit()
        in_memory.backup(self._database)
        in_memory.close()
