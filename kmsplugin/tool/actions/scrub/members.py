"""Compacts an etcd and defragments its members one at a time, through etcd's API alone."""

import contextlib
import time
from dataclasses import dataclass

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.output import tell, wait_while

# A list or a watch that began before the compacted revision is broken off, so those are given time to move on.
_PAUSE_BEFORE_COMPACTION = 2.0
_RECOVERY_TIMEOUT = 60.0


@dataclass(frozen=True)
class Member:
    name: str
    connection: Etcd
    leads: bool


@dataclass(frozen=True)
class Defragmented:
    member: str
    bytes_before: int
    bytes_after: int


def healthy_members(etcd: Etcd) -> list[Member]:
    """With the leader last. Raises if any is unhealthy, since the others would then have no quorum during a pause."""
    members = []
    for listed in etcd.members():
        name, problem = listed.name or f"{listed.id:x}", "it has not started"
        for url in listed.client_urls:
            try:
                status = (connection := etcd.through(url)).status()
            except KmsError as error:
                problem = str(error)
                continue
            if status.header.member_id != listed.id:
                problem = f"its address {url} leads to another member from here"
            elif status.errors or not status.leader:
                problem = "; ".join(status.errors) or "it has no leader"
            else:
                members.append(Member(name, connection, status.leader == listed.id))
                break
        else:
            raise KmsError(f"etcd's member {name} is not healthy: {problem}", "repair or remove that member first")
    return sorted(members, key=lambda member: member.leads)


def defragment(etcd: Etcd) -> list[Defragmented]:
    members, revision = healthy_members(etcd), etcd.status().header.revision
    if len(members) < 3:
        tell(
            f"This etcd has {'one member' if len(members) == 1 else 'two members'}, "
            "so requests will pause while it is defragmented."
        )
    time.sleep(_PAUSE_BEFORE_COMPACTION)
    done = list[Defragmented]()

    def obstacles() -> list[str]:
        try:
            members[:] = healthy_members(etcd)
        except KmsError as error:
            return [error.cause]
        return []

    # The members are asked anew before each step, since the leader may have changed.
    while member := next((each for each in members if each.name not in {row.member for row in done}), None):
        tell(f"Compacting and defragmenting {member.name}{', the leader' * member.leads}.")
        before = member.connection.status().db_size
        # Each member compacts in its own time, and answers this only once it is through.
        member.connection.compact(revision)
        member.connection.defragment()
        done.append(Defragmented(member.name, before, member.connection.status().db_size))
        wait_while(obstacles, _RECOVERY_TIMEOUT, "no further member was defragmented")
    return done


def compact_kine(kine: Etcd) -> None:
    """kine cannot defragment, and some versions refuse this too. The search shows what came of it."""
    tell("Asking kine to compact.")
    with contextlib.suppress(KmsError):
        kine.compact(kine.revision)
