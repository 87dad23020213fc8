"""Reads and writes what the rotation of a keyring on several nodes goes by: the Lease, the keyring and two files."""

import functools

from msgspec.structs import replace

from kmsplugin.daemon.backends.local.keyring import Entry
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.rotate import exchange_steps as steps
from kmsplugin.tool.actions.rotate.exchange_steps import Action, ExchangeState, version_of
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.keys.local import LocalAdmin
from kmsplugin.tool.keys.rotation_files import Membership, MembershipFile, OneTimeKeyFile
from kmsplugin.tool.kube import rotation_records
from kmsplugin.tool.kube.client import ApiError
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.discovery import cluster_uid
from kmsplugin.tool.kube.records import LEASE, annotate, read_records
from kmsplugin.tool.kube.rotation_records import NotAuthentic, name_for
from kmsplugin.tool.output import tell


class KeyExchange:
    """This node's part in bringing a new key to every node's keyring."""

    def __init__(self, survey: Survey, admin: LocalAdmin) -> None:
        self._survey, self._admin = survey, admin
        self._membership, self._one_time_key = MembershipFile(admin.path), OneTimeKeyFile(admin.path)
        self._tell_once = functools.cache(tell)
        # What this run has done.
        self.took_part = False  # So it begins no further rotation.
        self.given_up = False  # The rotation that it took part in has gone from the Lease before its end.
        self.added_key = False

    def is_needed(self, facts: Facts) -> bool:
        """A rotation that has begun goes on although the other nodes have been removed."""
        membership = self._membership.read()
        return facts.nodes > 1 or (membership is not None and not membership.over)

    def survey(self, facts: Facts) -> ExchangeState | None:
        """None if this node's apiserver is not seen, since a record speaks for one run of it."""
        if facts.api_problem or facts.local is None:
            return None
        ring, membership, lease = self._admin.keyring(), self._membership.read(), read_records(self._survey.kube)
        names = {name_for(server.name): server.name for server in facts.apiservers}
        records = []
        for name, annotation in lease.rotation.items():
            try:
                records.append(rotation_records.decode(name, annotation, ring.by_id))
            except NotAuthentic as error:
                self._tell_refused(names.get(name, name), str(error))
        key = self._one_time_key.read(membership.begun) if membership else None
        state = ExchangeState(
            facts,
            facts.local,
            self._cluster,
            lease.now,
            keys=frozenset(ring.by_id),
            active=self._admin.list_keys().require_active().id,
            records=records,
            membership=membership,
            public_key=str(key.public) if key else None,
        )
        for record in records:
            if why := state.why_refused(record):
                self._tell_refused(record.host, why)
        return state

    def require_place_for_key(self) -> None:
        self._one_time_key.require_folder()

    def apply(self, action: Action) -> None:
        match action:
            case steps.Publish():
                self._publish(action)
            case steps.MakeKey(version):
                entry = Entry.generate(version)
                tell(f"Stage 2: making {entry.kek.id}, which only decrypts for now.")
                # The note comes first, so that a run which is killed here does not make a second key.
                self._note(made=entry.kek.id)
                self._add(entry)
            case steps.ImportKey(kek_id, copy, offer):
                if key := self._one_time_key.read(offer.begun):
                    tell(f"Stage 3: importing {kek_id}, which only decrypts for now.")
                    self._add(rotation_records.open_copy(copy, key, offer, kek_id))
            case steps.Activate(kek_id):
                tell(f"Stage 4: every node holds {kek_id}, so this node now encrypts with it.")
                self._admin.activate(version_of(kek_id))
            case steps.Leave(completed):
                self._leave(completed=completed)
            case steps.End():
                self.end()

    def end(self) -> int:
        """Removes every node's record, and returns how many there were."""
        names = read_records(self._survey.kube).rotation
        if names:
            annotate(self._survey.kube, dict.fromkeys(names))
        self._note(over=True)
        self._one_time_key.destroy()
        return len(names)

    @functools.cached_property
    def _cluster(self) -> str:
        try:
            return cluster_uid(self._survey.kube)
        except ApiError as error:
            raise KmsError(f"cannot tell which cluster this is: {error}", "see deploy/rbac-cluster.yaml") from None

    def _publish(self, action: steps.Publish) -> None:
        record, keys, membership = action.record, self._admin.keyring().by_id, self._membership.read()
        if membership is None or membership.over or membership.begun != record.begun:
            tell(f"Stage 1: this node takes part in the rotation that replaces {record.old}.")
            membership = Membership(record.old, record.begun)
        self._membership.write(membership)
        self.took_part = True
        if record.new is None:
            record = replace(record, public_key=str(self._one_time_key.read_or_create(record.begun).public))
        else:
            self._one_time_key.destroy()
            for offer in action.recipients:
                tell(f"Sealing {record.new} to the one-time key of {offer.host}.")
                record.copies[digest(offer.public_key or "")] = rotation_records.seal_copy(keys[record.new], offer)
        annotate(self._survey.kube, {name_for(record.host): rotation_records.encode(record, keys[record.old])})

    def _add(self, entry: Entry) -> None:
        self._admin.add(entry)
        self._one_time_key.destroy()
        self.added_key = True

    def _leave(self, *, completed: bool) -> None:
        """An operator whose last run here ended with 3 runs it again, and must not get a second rotation for that."""
        if completed and (self.took_part or self._membership.is_recent()):
            tell("The rotation that this node took part in has ended, so this run makes no further key.")
            self.took_part = True
        else:
            self.given_up = self.took_part
        self._note(over=True)
        self._one_time_key.destroy()

    def _note(self, **changes: object) -> None:
        if membership := self._membership.read():
            self._membership.write(replace(membership, **changes))

    def _tell_refused(self, whose: str, why: str) -> None:
        self._tell_once(f"Refusing the rotation record of {whose} in the Lease kube-system/{LEASE}: {why}.")
