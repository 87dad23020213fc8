"""Status, Encrypt and Decrypt. All of it runs on one event loop, and only a call to a backend leaves it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.active_backends import ActiveBackends, Status
from kmsplugin.daemon.core.backend import Kek, Unseals
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.memory import Intermediate, slot_of
from kmsplugin.daemon.core.monitor import Monitor, Sample
from kmsplugin.daemon.core.report import Notice, Report, overall_state
from kmsplugin.daemon.errors import BadCiphertext, BadPlaintext, Busy, NoWritingKey, Unavailable, UnknownKey, quoted
from kmsplugin.daemon.formats import envelope, keyid
from kmsplugin.daemon.formats.envelope import MAX_CIPHERTEXT, MAX_PLAINTEXT, Direct, Hierarchical, WrappedDek

T = TypeVar("T")
_UNKNOWN_ID_GAP = 1.0
_VERSIONS_AHEAD = 8
_MISSING_KEPT, _MISSING_SECONDS = 8, 15 * 60
_MOST_PROOFS, _PROOF_SECONDS = 64, 60
_ASKED_IN_VAIN = "the apiserver recently asked for key id {}, which this node lacks, so some of its reads fail"


class Route(NamedTuple):
    """The backend and the key that open a DEK."""

    monitor: Monitor
    kek: Kek
    foreign: bool  # The backend does not list the DEK's key id, and opens it in a way of its own.


@dataclass
class _Proof:
    """What the backends have already shown to one command that is opening many DEKs."""

    unsealed: set[str] = field(default_factory=set)  # Names of backends.
    intermediates: dict[str, bytes] = field(default_factory=dict, repr=False)  # By KEK id.


class KeyService:
    """Answers the apiserver's three calls, from memory where it can and from the backends where it must."""

    def __init__(self, active: ActiveBackends) -> None:
        self._active = active
        self._memory = active.memory
        self._proofs: dict[str, _Proof] = {}
        self._missing = MissingKeys(active.shared.hooks.clock)

    def status(self) -> Status:
        return self._active.status

    async def encrypt(self, dek: bytes, deadline: Deadline) -> WrappedDek:
        if not 1 <= len(dek) <= MAX_PLAINTEXT:
            raise BadPlaintext(f"a plaintext has 1 to {MAX_PLAINTEXT} bytes, and this has {len(dek)}")
        policy, writer = self._active.serving.policy, self._active.serving.writer
        kek, refusal = writer.state.active, writer.state.write_refusal
        if refusal or kek is None:
            raise (refusal or Unavailable)(writer.cause)
        key_id = policy.key_id(kek)
        if policy.hierarchy:
            intermediate = self._memory.intermediate(kek.id)
            if intermediate is None or intermediate.wrapped is None:
                raise Unavailable(writer.cause)
            ciphertext = Hierarchical.seal(intermediate.key, intermediate.wrapped, key_id, dek).encode()
        else:
            aad = Direct.aad(key_id)
            try:
                ciphertext = Direct(
                    await _call(writer, "wrap", lambda: writer.backend.wrap(kek, dek, aad), deadline)
                ).encode()
            except UnknownKey as error:
                raise NoWritingKey(str(error)) from None
        if len(ciphertext) > MAX_CIPHERTEXT:
            raise NoWritingKey(f"{kek.id} makes ciphertexts over the apiserver's {MAX_CIPHERTEXT} bytes")
        wrapped = WrappedDek(key_id, ciphertext)
        if recovery := policy.recovery_for(kek):
            wrapped = recovery.annotate(wrapped, dek)
        self._memory.keep_dek(slot_of(key_id, ciphertext, wrapped.annotations), kek.id, dek)
        return wrapped

    def cached(self, key_id: str, ciphertext: bytes, annotations: Mapping[str, bytes]) -> bytes | None:
        """The first step of a Decrypt, which never waits. On None, go on to `decrypt`."""
        return self._memory.dek(slot_of(key_id, ciphertext, annotations))

    async def decrypt(self, wrapped: WrappedDek, deadline: Deadline) -> bytes:
        try:
            route = self._remembered(wrapped) or await self._find(wrapped)
        except UnknownKey:
            self._missing.note(wrapped)
            raise
        slot = slot_of(wrapped.key_id, wrapped.ciphertext, wrapped.annotations)

        def keep(dek: bytes) -> bytes:
            self._memory.keep_dek(slot, route.kek.id, dek)
            return dek

        async def unwrap(deadline: Deadline) -> bytes:
            return keep(await self._unwrap(route, wrapped, deadline))

        if (dek := self._open_in_memory(route, wrapped)) is not None:
            return keep(dek)
        return await self._memory.share_miss(slot, deadline, unwrap)

    async def prove(self, wrapped: WrappedDek, deadline: Deadline, proof_id: str = "") -> bytes:
        """Opens a DEK with no help from memory, as a daemon that has just started would have to.

        Such a daemon would unseal its keyring once, and unwrap each intermediate key once. So calls with the same
        `proof_id` share those.
        """
        route, proof = await self._find(wrapped), self._proof(proof_id)
        if route.monitor not in self._active.serving.configured:
            raise UnknownKey(
                f"no configured backend has key id {quoted(wrapped.key_id)}: it was only lent to the daemon, "
                "and a restart loses it"
            )
        monitor, kek_id = route.monitor, route.kek.id
        if isinstance(monitor.backend, Unseals) and monitor.name not in proof.unsealed:
            await monitor.requests.call("list", monitor.backend.prove_unsealing, deadline)
            proof.unsealed.add(monitor.name)
        if kek_id in proof.intermediates and isinstance(form := envelope.decode(wrapped.ciphertext), Hierarchical):
            with contextlib.suppress(BadCiphertext):
                return form.unseal(proof.intermediates[kek_id], wrapped.key_id)
        return await self._unwrap(route, wrapped, deadline, proof)

    def report(self) -> Report:
        backend_set, (healthz, key_id) = self._active.serving, self.status()
        backends = tuple(
            replace(monitor.report(), lent=monitor not in backend_set.configured) for monitor in backend_set.monitors
        )
        missing = self._missing.recent(lambda wrapped: self._route(wrapped, []) is not None)
        active = backend_set.writer.state.active
        recovery = backend_set.policy.recovery_for(active) if active else backend_set.policy.recovery
        report = Report(
            overall_state(backends),
            healthz,
            key_id,
            backend_set.policy.hierarchy,
            backends,
            self._memory.report(),
            lost_key_ids=tuple(sorted(kek for monitor in backend_set.monitors for kek in monitor.state.lost)),
            missing_key_ids=missing,
            recovery_public_key=str(recovery or ""),
            key_active_seconds=self._active.shared.hooks.clock() - self._active.writing_since,
        )
        asked_in_vain = (Notice(_ASKED_IN_VAIN.format(quoted(key_id)), Code.KEY_UNKNOWN) for key_id in missing)
        return report.with_notices([*backend_set.notices(), *asked_in_vain])

    def _proof(self, proof_id: str) -> _Proof:
        if proof_id and proof_id not in self._proofs and len(self._proofs) < _MOST_PROOFS:
            self._proofs[proof_id] = _Proof()
            asyncio.get_running_loop().call_later(_PROOF_SECONDS, self._proofs.pop, proof_id)
        return self._proofs.get(proof_id) or _Proof()

    def _remembered(self, wrapped: WrappedDek) -> Route | None:
        """A key that has left its keyring. It serves the apiserver, and proves nothing."""
        parsed = keyid.parse(wrapped.key_id)
        for monitor in self._active.serving.monitors if parsed else ():
            if kek := parsed and monitor.state.remembered.get(parsed.kek):
                return Route(monitor, kek, foreign=False)
        return None

    def _route(self, wrapped: WrappedDek, reasons: list[UnknownKey]) -> Route | None:
        """A working backend that lists the KEK comes first, then one that claims the DEK, then a failing one."""
        parsed = keyid.parse(wrapped.key_id)
        claimed = failing = None
        for monitor in self._active.serving.monitors:
            if kek := parsed and monitor.state.keks.get(parsed.kek):
                if not monitor.state.failing:
                    return Route(monitor, kek, foreign=False)
                failing = failing or Route(monitor, kek, foreign=False)
            elif reader := monitor.backend.foreign_reader:
                try:
                    if kek := reader.claim(wrapped, monitor.state.keks.values()):
                        claimed = claimed or Route(monitor, kek, foreign=True)
                except UnknownKey as reason:
                    reasons.append(reason)
        return claimed or failing

    async def _find(self, wrapped: WrappedDek) -> Route:
        """For an unknown id it has the backends look again, since another node may have rotated first."""
        asked, reasons = None, list[UnknownKey]()
        while (route := self._route(wrapped, reasons)) is None:
            backend_set = self._active.serving
            likely = [monitor for monitor in backend_set.monitors if _may_have(monitor, wrapped)]
            if asked is backend_set:
                raise _not_found(wrapped.key_id, [*likely, backend_set.writer], reasons)
            # If a reload ends this wait, the loop goes round again with the new backends.
            asked, reasons = backend_set, []
            await asyncio.gather(*(monitor.refresh() for monitor in likely if _may_ask(monitor, wrapped)))
        return route

    def _open_in_memory(self, route: Route, wrapped: WrappedDek) -> bytes | None:
        intermediate = self._memory.intermediate(route.kek.id)
        if intermediate is None or route.foreign or isinstance(form := envelope.decode(wrapped.ciphertext), Direct):
            return None
        try:
            return form.unseal(intermediate.key, wrapped.key_id)
        except BadCiphertext:
            if route.monitor.state.failing:
                raise
            return None  # Our copy may be the wrong one, so the backend gets to unwrap the one in the ciphertext.

    async def _unwrap(
        self, route: Route, wrapped: WrappedDek, deadline: Deadline, proof: _Proof | None = None
    ) -> bytes:
        monitor, kek, backend = route.monitor, route.kek, route.monitor.backend
        if monitor.state.closed:
            raise Unavailable(monitor.cause, code=monitor.state.code)
        if route.foreign and (reader := backend.foreign_reader):
            return await _call(monitor, "unwrap", lambda: reader.open_foreign(kek, wrapped), deadline)
        form = envelope.decode(wrapped.ciphertext)
        if isinstance(form, Direct):
            sample = Sample(form.wrapped, Direct.aad(wrapped.key_id))
        else:
            sample = Sample(form.carried, envelope.carried_aad(kek.id))
        unwrapped = await _watched(monitor, "unwrap", monitor.unwrapper.unwrap(kek, *sample, deadline))
        self._active.shared.samples.setdefault(kek.id, sample)
        if isinstance(form, Direct):
            return unwrapped
        dek = form.unseal(unwrapped, wrapped.key_id)
        if proof is not None:
            proof.intermediates[kek.id] = unwrapped
        if self._active.serving.policy.hierarchy:
            self._memory.keep_intermediate(kek.id, Intermediate(unwrapped))
        return dek


async def _call(monitor: Monitor, operation: str, work: Callable[[], T], deadline: Deadline) -> T:
    return await _watched(monitor, operation, monitor.requests.call(operation, work, deadline))


async def _watched(monitor: Monitor, operation: str, call: Awaitable[T]) -> T:
    """Has the monitor look at a backend that fails, and puts the backend's name in the error."""
    try:
        return await call
    except (Unavailable, UnknownKey, NoWritingKey) as error:
        if not isinstance(error, Busy):  # A refresh would only add to its load.
            monitor.refresh_after_failure(operation)
        raise error.within(monitor.name) from None


def _not_found(key_id: str, asked: list[Monitor], reasons: list[UnknownKey]) -> Unavailable | UnknownKey:
    """`reasons` are why backends that know of such a key cannot use it. The first of them that has a fix decides."""
    detail = "".join(f"; {reason.cause}" for reason in reasons)
    for monitor in asked:
        if monitor.state.failing:
            cause = f"cannot look for key id {quoted(key_id)}: {monitor.cause}{detail}"
            return Unavailable(cause, code=monitor.state.code)
    decisive = next((reason for reason in reasons if reason.fix), UnknownKey(code=Code.KEY_UNKNOWN))
    return UnknownKey(f"no configured backend has key id {quoted(key_id)}{detail}", decisive.fix, code=decisive.code)


def _may_have(monitor: Monitor, wrapped: WrappedDek) -> bool:
    if parsed := keyid.parse(wrapped.key_id):
        return monitor.backend.name == parsed.backend
    return monitor.backend.foreign_reader is not None and wrapped.plain_transit_version() is not None


def _may_ask(monitor: Monitor, wrapped: WrappedDek) -> bool:
    """An id just ahead of ours is what a rotation elsewhere looks like, and a wrong NOT_FOUND would fail a read.

    So it always waits its turn for a refresh. Any other id gets one only if none was just asked for.
    """
    version = parsed.version if (parsed := keyid.parse(wrapped.key_id)) else wrapped.plain_transit_version() or 0
    newest = max((kek.version for kek in monitor.state.keks.values()), default=0)
    ahead = newest < version <= newest + _VERSIONS_AHEAD
    return (ahead and not monitor.state.failing) or not monitor.asked_within(_UNKNOWN_ID_GAP)


class MissingKeys:
    """The last few key ids that Decrypt could not find, each until its key arrives or nobody asks for it any more."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._asked: dict[str, tuple[float, WrappedDek]] = {}

    def note(self, wrapped: WrappedDek) -> None:
        self._asked.pop(wrapped.key_id, None)
        self._asked[wrapped.key_id] = self._clock(), wrapped
        if len(self._asked) > _MISSING_KEPT:
            del self._asked[next(iter(self._asked))]

    def recent(self, has_key: Callable[[WrappedDek], bool]) -> tuple[str, ...]:
        self._asked = {
            key_id: (when, wrapped)
            for key_id, (when, wrapped) in self._asked.items()
            if self._clock() - when < _MISSING_SECONDS and not has_key(wrapped)
        }
        return tuple(key_id[:1024] for key_id in self._asked)
