"""Chooses the folders that `scrub` searches, and tells a member's own files from the others in them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node import etcd_members
from kmsplugin.tool.node.etcd_members import MemberFolders, is_locked, same_file
from kmsplugin.tool.node.settings import ApiserverSettings

# k3s and RKE2 keep these small files of their own in the data folder.
_INSTALLERS_FILES = ("config", "name")
_NAME_IT = "run this as root, or name etcd's folder with --data-dir"


@dataclass(frozen=True)
class Listing:
    """The files in some members' folders."""

    own: list[Path]
    strays: dict[Path, Path]  # Each with the member's folder that it was found in.


def members_here(
    etcds: Sequence[Etcd], apiserver: ApiserverSettings | None, data_dir: Path | None
) -> list[MemberFolders]:
    """The member that is named or configured, and those of any of these etcds that are seen running."""
    running = etcd_members.running_members()
    named = MemberFolders.at(data_dir) if data_dir else etcd_members.configured_member(apiserver)
    found = [etcd_members.with_true_log(named, running)] if named and (data_dir or named.database.exists()) else []
    ids = found[0].ids() if found else None
    # --data-dir chooses among the members of its own etcd, and leaves any other etcd in.
    wanted = _member_ids([each for each in etcds if not (data_dir and (ids is None or ids[0] == each.cluster_id))])
    for member in running:
        if member.on_this_network and member.ids() in wanted and not any(map(member.is_same, found)):
            found.append(member)
    return found


def require_readable(members: Sequence[MemberFolders]) -> None:
    if not members:
        raise ConfigError("no member of this etcd was found on this machine", _NAME_IT)
    for member in members:
        if not os.access(member.database, os.R_OK):
            raise ConfigError(f"there is no readable {member.database}", _NAME_IT)


def doubts_about(members: Sequence[MemberFolders], etcds: Sequence[Etcd]) -> Iterator[Finding]:
    """Why a search of these folders might not be one of all that these etcds keep on this node."""
    known = _member_ids(etcds)
    for member in members:
        logs = member.log_files()
        if not is_locked(member.database) or member.ids() not in (None, *known):
            yield not_running(member)
        elif not logs or not is_locked(logs[-1]):
            message = (
                f"the write-ahead log that the member in {member.data} writes was not found, so it was not searched"
            )
            yield Finding("unproven", "log", message, "run this as root, where it can see etcd's process")
    seen = {ids[0] for member in members if (ids := member.ids())}
    for etcd in etcds[1:]:
        if etcd.cluster_id not in seen and etcd.is_on_this_machine:
            message = f"etcd at {etcd.endpoint} is on this node too, and its folder was not found"
            yield Finding("unproven", "folder", message, "run this as root, where it can see that etcd's process")


def not_running(member: MemberFolders) -> Finding:
    message = f"{member.database} belongs to no running member of this etcd"
    return Finding("unproven", "folder", message, "leave --data-dir out, or name a running member's own folder with it")


def list_files(members: Sequence[MemberFolders]) -> Listing:
    own = [path for member in members for path in _own_files(member)]
    strays: dict[Path, Path] = {}
    for member in members:
        # The last two are often links, to another disk.
        for top in (member.data, member.database.parent, member.log):
            for path in files_in(top) if top.is_dir() else ():
                # A further name for a member's file has nothing in it that the file has not.
                if not _is_empty(path) and not any(same_file(path, each) for each in (*own, *strays)):
                    strays[path] = top
    return Listing(own, strays)


def files_in(top: Path) -> list[Path]:
    """Links are not followed: what they lead to is not in this folder."""

    def refuse(error: OSError) -> None:
        raise KmsError(f"cannot search {error.filename}: {error.strerror}")

    paths = (Path(folder, name) for folder, _, names in os.walk(top, onerror=refuse) for name in names)
    return sorted(path for path in paths if path.is_file() and not path.is_symlink())


def _own_files(member: MemberFolders) -> list[Path]:
    raft_snapshots, next_logs = member.database.parent.glob("*.snap"), member.log.glob("[0-9].tmp")
    installers = (member.data / name for name in _INSTALLERS_FILES)
    return [
        member.database,
        *sorted([*raft_snapshots, *member.log_files(), *next_logs, *filter(Path.is_file, installers)]),
    ]


def _is_empty(path: Path) -> bool:
    try:
        return not path.stat().st_size
    except FileNotFoundError:
        return True


def _member_ids(etcds: Sequence[Etcd]) -> set[tuple[int, int]]:
    return {(etcd.cluster_id, member.id) for etcd in etcds for member in etcd.members()}
