"""What each node's `check` leaves for the others: the rules that its apiserver has loaded, and its daemon's key ids.

No apiserver shows which keys its plugin holds, and before 1.34 none shows its file. The records are annotations on one
Lease, and hold no secret. Each is tied to one run of one apiserver and to the file that it had loaded then.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from kmsplugin.cluster.api.apiservers import Sighting
from kmsplugin.cluster.api.kube import ApiError, Kube
from kmsplugin.cluster.encryption.rules import Rules
from kmsplugin.cluster.facts import Keys, digest
from kmsplugin.cluster.leases import LEASES
from kmsplugin.cluster.node.processes import same_start

LEASE = "kmsplugin"
_ANNOTATION = "v1.node.kmsplugin.internal/"
# A keyring or a config can change with no sign that another node could see.
KEYS_TRUSTED_SECONDS = 15 * 60


@dataclass(frozen=True)
class Record:
    host: str
    identity: str | None
    time: float
    started: float
    reloaded: float
    key_digests: Mapping[str, str]
    rules: Rules | None
    keys: Keys

    @classmethod
    def of(cls, host: str, sighting: Sighting, rules: Rules | None, keys: Keys) -> "Record":
        public = Keys(keys.writes, keys.holds, keys.upcoming)
        return cls(
            host,
            sighting.identity,
            sighting.now,
            sighting.started,
            sighting.reloaded,
            sighting.key_digests,
            rules,
            public,
        )

    def is_about(self, sighting: Sighting) -> bool:
        return same_start(self.started, sighting.started) and self.identity in (None, sighting.identity)

    def rules_for(self, sighting: Sighting) -> Rules | None:
        return self.rules if self.reloaded == sighting.reloaded else None

    def keys_for(self, sighting: Sighting) -> Keys | None:
        if abs(sighting.now - self.time) > KEYS_TRUSTED_SECONDS:
            return None
        if self.key_digests == sighting.key_digests:
            return self.keys
        # Its apiserver has taken another key since, so what the record foretold is past.
        return replace(self.keys, writes="", upcoming=frozenset())


def read_records(kube: Kube) -> list[Record]:
    try:
        items = kube.get(LEASES, fieldSelector=f"metadata.name={LEASE}").get("items") or ()
    except ApiError:
        return []
    records = []
    for name, text in (pair for item in items for pair in item["metadata"].get("annotations", {}).items()):
        if name.startswith(_ANNOTATION):
            with contextlib.suppress(ValueError):  # One that cannot be read proves nothing, which is safe.
                records.append(msgspec.json.decode(text, type=Record))
    return records


def write_record(kube: Kube, record: Record) -> None:
    annotate(kube, {_ANNOTATION + digest(record.host)[-16:]: msgspec.json.encode(record).decode()})


def annotate(kube: Kube, annotations: Mapping[str, str | None], unchanged_since: str | None = None) -> None:
    """None takes an annotation away. With `unchanged_since`, a Lease at another version gives HTTP 409."""
    version = {"resourceVersion": unchanged_since} if unchanged_since else {}
    body = {"metadata": {"name": LEASE, "annotations": annotations, **version}}
    try:
        kube.send("PATCH", f"{LEASES}/{LEASE}", body, content_type="application/merge-patch+json")
    except ApiError as error:
        if error.status != 404:
            raise
        kube.send("POST", LEASES, body)
