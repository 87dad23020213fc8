"""Chooses this node's next step in the rotation of a keyring that several nodes have. It does no I/O.

docs/formats.md has the five stages, and why they are safe.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.engine import Do, Refuse, Step, Wait
from kmsplugin.tool.checks.facts import Apiserver, Facts
from kmsplugin.tool.checks.verdicts import next_event, visibility
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.rotation_files import Membership
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.lock import Turn
from kmsplugin.tool.kube.rotation_records import RotationRecord
from kmsplugin.tool.node.processes import same_start

ROTATING = Turn("rotating keys")
RECORD_LIFE = 36 * 3600
_RENEWED_WITHIN = 24 * 3600  # Of a record's end.


@dataclass(frozen=True)
class ExchangeState:
    """All that the choice depends on."""

    facts: Facts
    local: Apiserver
    cluster: str
    now: float  # By the apiserver's clock.
    keys: frozenset[str]  # The KEK ids in this node's keyring.
    active: str
    records: Sequence[RotationRecord] = ()  # Those that are authentic. Not all of them count.
    membership: Membership | None = None
    public_key: str | None = None  # That of the one-time key which this node still has for that rotation.

    def shown_by(self, server: Apiserver) -> set[str]:
        """The KEKs that its providers encrypt with, as far as this node knows them."""
        key_ids = (keyid.parse(self.facts.key_ids.get(each, "")) for each in server.key_digests.values())
        return {key_id.kek for key_id in key_ids if key_id}

    @cached_property
    def in_use(self) -> set[str]:
        """The keys of this keyring that some node encrypts with."""
        return {self.active}.union(*(self.shown_by(server) & self.keys for server in self.facts.apiservers))

    @property
    def nodes_disagree(self) -> bool:
        """As after a rotation that was given up half way, or when a node has come back with an old keyring."""
        return any(each.key_digests and self.active not in self.shown_by(each) for each in self.facts.apiservers)

    @property
    def open_membership(self) -> Membership | None:
        return self.membership if self.membership and not self.membership.over else None

    def why_refused(self, record: RotationRecord) -> str:
        last = self.membership
        if record.cluster != self.cluster:
            return "it is from another cluster"
        if last and (record.begun < last.begun or (record.begun == last.begun and last.over)):
            return "it is from an earlier rotation"
        is_ours = last is not None and (last.begun, last.old) == (record.begun, record.old)
        if not is_ours and record.old not in self.in_use and record.new != self.active:
            return "it is from an earlier rotation"
        return "it has expired" if record.until < self.now and not is_ours else ""

    @cached_property
    def accepted(self) -> list[RotationRecord]:
        return [record for record in self.records if not self.why_refused(record)]


@dataclass(frozen=True)
class Publish:
    """Write this node's record. Its one-time key and its copies are still to be made."""

    record: RotationRecord
    recipients: Sequence[RotationRecord] = ()


@dataclass(frozen=True)
class MakeKey:
    version: int


@dataclass(frozen=True)
class ImportKey:
    kek_id: str
    copy: bytes
    offer: RotationRecord


@dataclass(frozen=True)
class Activate:
    kek_id: str


@dataclass(frozen=True)
class Leave:
    """Note that the rotation which this node took part in has gone from the Lease."""

    completed: bool


@dataclass(frozen=True)
class End:
    """Remove every node's record, because the rotation is complete or is being given up."""


Action = Publish | MakeKey | ImportKey | Activate | Leave | End


@dataclass(frozen=True)
class Rotation:
    """One rotation as this node sees it."""

    state: ExchangeState
    old: str
    begun: int

    @property
    def is_joined(self) -> bool:
        membership = self.state.open_membership
        return membership is not None and membership.begun == self.begun

    @cached_property
    def records(self) -> dict[str, RotationRecord]:
        return {each.host: each for each in self.state.accepted if (each.old, each.begun) == (self.old, self.begun)}

    def record_of(self, server: Apiserver) -> RotationRecord | None:
        """Only one that still speaks for the node: after a reboot it may have another keyring, or no one-time key."""
        record = self.records.get(server.name)
        is_current = record and record.until > self.state.now and same_start(record.started, server.started or 0)
        return record if is_current else None

    @cached_property
    def candidates(self) -> set[str]:
        """What might be the new key. A key that was staged before this rotation is not, since it may have leaked."""
        state = self.state
        named = {record.new for server in state.facts.apiservers if (record := self.records.get(server.name))}
        made = state.membership.made if state.membership and self.is_joined else None
        found = {*named, *state.in_use, made if made in state.keys else None}
        return {kek_id for kek_id in found if kek_id and version_of(kek_id) > version_of(self.old)}

    @property
    def new(self) -> str | None:
        return max(sorted(self.candidates), key=version_of, default=None)

    @property
    def stage(self) -> int:
        """The last that this node has taken."""
        if self.new == self.state.active:
            return 4
        return 3 if self.new in self.state.keys else 1


def version_of(kek_id: str) -> int:
    parsed = keyid.parse(kek_id)
    assert parsed
    return parsed.version


def under_way(state: ExchangeState) -> Rotation | None:
    latest = max(state.accepted, key=lambda record: record.begun, default=None)
    return Rotation(state, latest.old, latest.begun) if latest else None


def next_rotation(state: ExchangeState) -> Rotation:
    """Where nodes disagree, it brings all of them to the newest key in use, and makes none."""
    earliest = state.membership.begun + 1 if state.membership else 0
    return Rotation(state, min(state.in_use, key=version_of), max(int(state.now), earliest))


def leaving(state: ExchangeState) -> Do[Action] | None:
    membership = state.open_membership
    if membership is None or any(record.begun == membership.begun for record in state.accepted):
        return None
    return Do(Leave(completed=state.active != membership.old and not state.nodes_disagree), ROTATING)


def choose(rotation: Rotation) -> Step[Action] | None:
    """None once every apiserver encrypts with the new key, so that the objects can be rewritten."""
    state, new = rotation.state, rotation.new
    if conflict := _two_keys_with_one_version(rotation):
        return Refuse([conflict])
    if new and new not in state.keys and (step := _import(rotation, new)):
        return step
    if new in state.keys and new not in state.facts.here.keys.holds:
        message = f"the daemon has not loaded {new} from the keyring"
        return Wait([Finding("unproven", "seen", message, "run `kmsplugin doctor`")], for_others=False)
    if step := _publish(rotation):
        return step
    if absent := list(_absent_nodes(state.facts)):
        return Wait(absent)
    if new is None:
        return _make_key(rotation)
    if new not in state.keys:
        holders = [host for host, record in rotation.records.items() if record.new == new]
        return _wait_for(rotation, holders, f"has not sealed {new} to this node yet")
    return _switch(rotation, new)


def _switch(rotation: Rotation, new: str) -> Step[Action] | None:
    """Activates the new key once every node holds it, and then waits until every apiserver encrypts with it."""
    state = rotation.state
    behind = [server for server in state.facts.apiservers if new not in state.shown_by(server)]
    records = {server.name: rotation.record_of(server) for server in behind}
    if state.active != new:
        lacking = [host for host, record in records.items() if record is None or record.new != new]
        return _wait_for(rotation, lacking, f"does not hold {new} yet") if lacking else Do(Activate(new), ROTATING)
    if inactive := [host for host, record in records.items() if record is None or record.writes != new]:
        return _wait_for(rotation, inactive, f"does not encrypt with {new} yet")
    if behind:
        message = f"apiserver {', '.join(records)} has not switched to {new} yet; it asks for its key once a minute"
        fix = "run `kmsplugin status` on that node"
        return Wait([Finding("unproven", "agree", message, fix, about=tuple(records))], for_others=False)
    return None


def _two_keys_with_one_version(rotation: Rotation) -> Finding | None:
    new = rotation.new
    for other in sorted(rotation.candidates | rotation.state.keys):
        if new and other != new and version_of(other) == version_of(new):
            message = f"the nodes have two keys with one version, {new} and {other}"
            fix = "give this rotation up with `kmsplugin rotate-keys --give-up`, and see docs/migration.md#two-keyrings"
            return Finding("failed", "agree", message, fix, about=(new, other))
    return None


def _import(rotation: Rotation, new: str) -> Do[Action] | None:
    state = rotation.state
    offer = rotation.records.get(state.local.name)
    if offer is None or state.public_key is None or not rotation.is_joined:
        return None
    for record in rotation.records.values():
        if record.new == new and (copy := record.copies.get(digest(state.public_key))):
            return Do(ImportKey(new, copy, offer), ROTATING)
    return None


def _publish(rotation: Rotation) -> Do[Action] | None:
    """None if this node's record says all that there is to say."""
    state = rotation.state
    new = rotation.new if rotation.new in state.keys else None
    recipients = list(_in_need_of_a_copy(rotation)) if new else []
    wanted = RotationRecord(
        cluster=state.cluster,
        old=rotation.old,
        begun=rotation.begun,
        host=state.local.name,
        started=state.local.started or 0,
        until=state.now + RECORD_LIFE,
        writes=state.active,
        newest=max(map(version_of, state.keys)),
        new=new,
        public_key=None if new else state.public_key,
        copies={},
    )
    own = rotation.record_of(state.local)
    is_current = (
        own is not None
        and rotation.is_joined
        and own.until > state.now + _RENEWED_WITHIN
        and replace(own, started=wanted.started, until=wanted.until, copies={}) == wanted
        and (new is not None or state.public_key is not None)
        and all(digest(each.public_key or "") in own.copies for each in recipients)
    )
    return None if is_current else Do(Publish(wanted, recipients), ROTATING)


def _in_need_of_a_copy(rotation: Rotation) -> Iterator[RotationRecord]:
    """Only a node whose apiserver shows the old key gets one. No record can make an apiserver show that."""
    state = rotation.state
    others = [each for host, each in rotation.records.items() if host != state.local.name and each.new == rotation.new]
    for server in state.facts.apiservers:
        offer = rotation.record_of(server)
        if server.local or offer is None or offer.public_key is None:
            continue
        still_old = rotation.old in state.shown_by(server) and rotation.new not in state.shown_by(server)
        if still_old and not any(digest(offer.public_key) in record.copies for record in others):
            yield offer


def _make_key(rotation: Rotation) -> Step[Action]:
    state = rotation.state
    offers = {server.name: rotation.record_of(server) for server in state.facts.apiservers}
    if missing := [host for host, offer in offers.items() if offer is None]:
        return _wait_for(rotation, missing, "has not joined this rotation")
    if ahead := [each.name for each in state.facts.apiservers if rotation.old not in state.shown_by(each)]:
        return _wait_for(rotation, ahead, f"does not encrypt with {rotation.old}, and has not said with what")
    # It is always the same node, whose keyring remembers each version that it has made, whatever becomes of etcd.
    if (maker := min(offers)) != state.local.name:
        return _wait_for(rotation, [maker], "has not made the new key yet")
    return Do(MakeKey(max(offer.newest for offer in offers.values() if offer) + 1), ROTATING)


def _absent_nodes(facts: Facts) -> Iterator[Finding]:
    yield from next_event.of_down_nodes(facts)
    for server in facts.apiservers:
        about = (server.name,)
        if server.address is None:
            fix = "bring it back. If it is running, give its address with --server URL"
            yield Finding("unproven", "seen", f"the apiserver of {server.name} does not answer", fix, about=about)
        elif server.kms_problem:
            fix = f"run `kmsplugin doctor` on {server.name}"
            yield Finding("failed", "agree", visibility.unhealthy(server), fix, about=about)


def _wait_for(rotation: Rotation, hosts: Iterable[str], lack: str) -> Wait:
    findings = [
        Finding(
            "unproven",
            "agree",
            f"{host} {lack}",
            f"run `kmsplugin rotate-keys` on {host}, which needs release 0.3.0 or later",
            about=(host,),
        )
        for host in sorted(hosts)
    ]
    progress = tuple((each.host, each.new, each.writes, each.public_key) for each in rotation.records.values())
    return Wait(findings, progress=progress)
