"""Lets nodes take turns, so that a command can run on all of them at once.

A claim is an annotation on the Lease that holds the nodes' records. It lapses unless it is renewed, so a command
that is killed holds the others up only for a while.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from kmsplugin.cluster.api.kube import ApiError, Kube
from kmsplugin.cluster.api.records import LEASE, annotate
from kmsplugin.cluster.facts import digest
from kmsplugin.cluster.leases import LEASES
from kmsplugin.core.errors import KmsError

_ANNOTATION = "v1.turn.kmsplugin.internal/"
# Longer than an apiserver takes to load a file that a killed command has left for it.
_LIFE, _RENEWAL = 90.0, 15.0
_TRIES = 20


@dataclass(frozen=True)
class Claim:
    host: str
    doing: str
    shared: bool  # Whether other nodes may do the same thing meanwhile.
    until: float  # By the apiserver's clock.

    def __str__(self) -> str:
        return f"{self.host} is {self.doing}"


class Taken(KmsError):
    """It is another node's turn."""


class Turns:
    """This node's view of the cluster's claims."""

    def __init__(self, kube: Kube, host: str | None = None) -> None:
        self._kube, self._host = kube, host or socket.gethostname()
        self._name = _ANNOTATION + digest(self._host)[-16:]

    def of_others(self) -> list[Claim]:
        return self._read()[0]

    @contextlib.contextmanager
    def hold(self, doing: str, *, shared: bool = False) -> Iterator[None]:
        """Raises Taken. After an error in the block, the claim is left to lapse: the change may still be under way."""
        self._claim(doing, shared)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL):
                with contextlib.suppress(KmsError):  # The only apiserver may be restarting.
                    self._claim(doing, shared)

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
        renewer.join()
        with contextlib.suppress(KmsError):
            annotate(self._kube, {self._name: None})

    def _claim(self, doing: str, shared: bool) -> None:
        for _ in range(_TRIES):
            claims, now, version = self._read()
            for claim in claims:
                if not (shared and claim.shared and claim.doing == doing):
                    raise Taken(str(claim))
            try:
                if version is None:
                    annotate(self._kube, {})
                    continue
                mine = msgspec.json.encode(Claim(self._host, doing, shared, now + _LIFE)).decode()
                return annotate(self._kube, {self._name: mine}, unchanged_since=version)
            except ApiError as error:
                if error.status != 409:
                    raise
        raise Taken("other nodes keep changing the Lease kube-system/kmsplugin")

    def _read(self) -> tuple[list[Claim], float, str | None]:
        """The other nodes' live claims, the time, and the Lease's version if it exists."""
        response = self._kube.request("GET", f"{LEASES}?fieldSelector=metadata.name%3D{LEASE}")
        now = parsedate_to_datetime(response.headers["Date"]).timestamp()
        about: dict[str, Any] = next((item["metadata"] for item in json.loads(response.data).get("items") or ()), {})
        claims = []
        for name, text in about.get("annotations", {}).items():
            if name.startswith(_ANNOTATION) and name != self._name:
                with contextlib.suppress(ValueError):
                    claims.append(msgspec.json.decode(text, type=Claim))
        return [claim for claim in claims if claim.until > now], now, about.get("resourceVersion")
