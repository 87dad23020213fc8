"""Compacts an etcd and defragments its members one at a time, through etcd's API alone."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd.client import Etcd, NeedsEtcdRoot
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.lock import Turn
from kmsplugin.tool.node.etcd_members import MemberFolders
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while
from kmsplugin.tool.rpc import etcd_pb2

# A list or a watch that began before the compacted revision is broken off, so those are given time to move on.
_PAUSE_BEFORE_COMPACTION = 2.0
_RECOVERY_TIMEOUT = 60.0


# The second database may be a little larger than what is in use, and the member goes on writing its log.
_ROOM_FACTOR, _ROOM_TO_SPARE = 1.1, 8 << 20
_OUT_OF_SPACE = "alarm:NOSPACE"
DEFRAGMENTING = Turn("defragmenting etcd", lasting=True)


@dataclass(frozen=True)
class Member:
    """A voting member that answers. Only its id tells it from the others, since two may have one name."""

    id: int
    name: str
    connection: Etcd
    leads: bool
    out_of_space: bool  # etcd has raised the alarm that refuses every write.


@dataclass(frozen=True)
class Defragmented:
    member: str
    member_id: str
    bytes_before: int
    bytes_after: int


def healthy_members(etcd: Etcd) -> list[Member]:
    """With the leader last. Raises if any is unhealthy, since the others would then have no quorum during a pause."""
    members = [_reach(etcd, listed) for listed in etcd.members() if not listed.is_learner]
    return sorted(members, key=lambda member: member.leads)


def _reach(etcd: Etcd, listed: etcd_pb2.Member) -> Member:
    name, problem = listed.name or f"{listed.id:x}", "it has not started"
    # The endpoint that we came by may be the only one of its addresses that works from here.
    for url in (*listed.client_urls, etcd.endpoint):
        try:
            status = (connection := etcd if url == etcd.endpoint else etcd.through(url)).status()
        except NeedsEtcdRoot:
            raise
        except KmsError as error:
            problem = str(error)
            continue
        # Compacting and defragmenting is the cure for that one alarm, so it is no reason to refuse them.
        errors = [each for each in status.errors if _OUT_OF_SPACE not in each]
        if status.header.member_id != listed.id:
            if url in listed.client_urls:
                problem = f"its address {url} leads to another member from here"
        elif errors or not status.leader:
            problem = "; ".join(errors) or "it has no leader"
        else:
            return Member(listed.id, name, connection, status.leader == listed.id, bool(status.errors))
    raise KmsError(
        f"etcd's member {name} is not healthy: {problem}",
        "bring it back, or make it reachable from here. "
        f"If it is gone for good, run `etcdctl member remove {listed.id:x}`",
    )


def defragment(etcd: Etcd, local: Sequence[MemberFolders]) -> list[Defragmented]:
    """`local` are the members on this node, which are the only ones whose free disk space can be known."""
    members, revision = healthy_members(etcd), etcd.status().header.revision
    if len(members) < 3:
        tell(
            f"This etcd has {'one member' if len(members) == 1 else 'two members'}, "
            "so requests will pause while it is defragmented."
        )
    time.sleep(_PAUSE_BEFORE_COMPACTION)
    done = dict[int, Defragmented]()

    def obstacles() -> list[str]:
        try:
            members[:] = healthy_members(etcd)
        except KmsError as error:
            return [error.cause]
        return []

    # The members are asked anew before each step, since the leader may have changed.
    while member := next((each for each in members if each.id not in done), None):
        tell(f"Compacting and defragmenting {member.name}{', the leader' if member.leads else ''}.")
        before = member.connection.status().db_size
        # Each member compacts in its own time, and answers this only once it is through.
        member.connection.compact(revision)
        for folders in local:
            if folders.ids() == (etcd.cluster_id, member.id):
                _require_room(member, folders)
        member.connection.defragment()
        done[member.id] = Defragmented(member.name, f"{member.id:x}", before, member.connection.status().db_size)
        wait_while(obstacles, _RECOVERY_TIMEOUT, "no further member was defragmented")
    return list(done.values())


def _require_room(member: Member, folders: MemberFolders) -> None:
    """A defragmentation writes a second database beside the first, and an older etcd crashes if the disk fills."""
    needed = int(member.connection.status().db_size_in_use * _ROOM_FACTOR) + _ROOM_TO_SPARE
    free = shutil.disk_usage(folders.database.parent).free
    if free < needed:
        raise KmsError(
            f"etcd's member {member.name} was not defragmented, since that takes {needed >> 20} MiB, "
            f"and the disk of {folders.data} has {free >> 20} MiB free",
            "make room on that disk",
        )


def left_to_do(etcd: Etcd) -> Iterator[Finding]:
    """What a defragmentation does not settle."""
    for learner in (each for each in etcd.members() if each.is_learner):
        message = f"etcd's member {learner.name or f'{learner.id:x}'} is a learner, which cannot be defragmented"
        fix = f"once it has caught up, run `etcdctl member promote {learner.id:x}`, and then this command again"
        yield Finding("unproven", "learner", message, fix)
    if any(_OUT_OF_SPACE in each for each in etcd.status().errors):
        message = "etcd has run out of space, and refuses every write until its alarm is cleared"
        yield Finding("failed", "alarm", message, "once it has been defragmented, run `etcdctl alarm disarm`")


def compact_kine(kine: Etcd) -> None:
    """kine cannot defragment, and some versions refuse this too. The search shows what came of it."""
    tell("Asking kine to compact.")
    with contextlib.suppress(KmsError):
        kine.compact(kine.revision)
