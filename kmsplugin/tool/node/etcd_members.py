"""The etcd members on this node, and the folders in which they keep their data."""

import contextlib
import fcntl
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from kmsplugin.tool.node import processes
from kmsplugin.tool.node.installers import distribution_of
from kmsplugin.tool.node.manifest import read_manifest
from kmsplugin.tool.node.settings import ApiserverSettings
from kmsplugin.tool.rpc import etcd_pb2

DATABASE, _LOG = "member/snap/db", "member/wal"
_METADATA_RECORD = 1
_LOG_HEAD = 512


@dataclass(frozen=True)
class MemberFolders:
    """A member's data folder, and that of its write-ahead log, which may be on another disk."""

    data: Path
    log: Path
    on_this_network: bool = True  # If not, it may be another node's, as where nodes are containers.

    @classmethod
    def at(cls, data: Path, log: Path | None = None) -> Self:
        return cls(data, log or data / _LOG)

    @property
    def database(self) -> Path:
        return self.data / DATABASE

    def log_files(self) -> list[Path]:
        return sorted(self.log.glob("*.wal"))

    def ids(self) -> tuple[int, int] | None:
        """Its cluster's id and its own, from the start of its newest log file."""
        with contextlib.suppress(OSError, IndexError, DecodeError):
            with self.log_files()[-1].open("rb") as file:
                head = file.read(_LOG_HEAD)
            while head.strip(b"\0"):
                # Seven bytes give a record's length, and the eighth its padding.
                end = 8 + int.from_bytes(head[:7], "little")
                record = etcd_pb2.LogRecord.FromString(head[8:end])
                if record.type == _METADATA_RECORD:
                    found = etcd_pb2.LogMetadata.FromString(record.data)
                    return found.cluster_id, found.member_id
                head = head[end + (head[7] & 7) :]
        return None

    def is_same(self, other: "MemberFolders") -> bool:
        return same_file(self.database, other.database)


def running_members() -> list[MemberFolders]:
    """Found by the files that they have open, which is true however a flag, a variable or a config has set them up."""
    by_process = defaultdict[int, list[processes.OpenFile]](list)
    for file in processes.open_files():
        by_process[file.pid].append(file)
    members = []
    for files in by_process.values():
        database = next((each for each in files if each.name.endswith(f"/{DATABASE}")), None)
        log = next((each for each in files if each.name.endswith(".wal")), None)
        if database and log:
            members.append(MemberFolders(database.path.parents[2], log.path.parent, database.on_this_network))
    return members


def with_true_log(member: MemberFolders, running: list[MemberFolders]) -> MemberFolders:
    """The same member, with the folder in which its process really writes its log."""
    log = next((each.log for each in running if each.is_same(member)), member.log)
    return member if same_file(log, member.log) else replace(member, log=log)


def configured_member(apiserver: ApiserverSettings | None) -> MemberFolders | None:
    """The one that this node's installer has set up."""
    if apiserver and (distribution := distribution_of(apiserver)):
        return MemberFolders.at(distribution.server / "db/etcd")
    if apiserver and apiserver.files and (manifest := apiserver.files[0].with_name("etcd.yaml")).exists():
        etcd = read_manifest(manifest, Path(), "data-dir")
        if data := etcd.file_of("data-dir"):
            return MemberFolders.at(data, etcd.file_of("wal-dir"))
    return None


def kine_folder(apiserver: ApiserverSettings | None) -> Path | None:
    distribution = distribution_of(apiserver) if apiserver else None
    return distribution.server / "db" if distribution else None


def is_locked(path: Path) -> bool:
    """A running etcd locks its database in one way, and its log in another. Neither takes a look at its process."""
    try:
        with path.open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        pass
    return False


def same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
