"""Opens stored values as an apiserver would, with whichever keys are at hand."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Literal, NamedTuple

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import BadCiphertext, KmsError, Unavailable, UnknownKey
from kmsplugin.daemon.formats import keyid, recovery
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.tool.etcd import values
from kmsplugin.tool.etcd.values import IDENTITY, KMS_V2, Provider

# Unwraps a DEK, or gives None if there is no way to ask. It is told the provider, if the apiserver's file has it.
Unwrap = Callable[[Provider | None, WrappedDek], bytes | None]
# "no key": no key at hand opens it. "damaged": the right key does not. "untried": there was no key to try.
# "unavailable": whatever may hold its key is failing.
Readability = Literal["opens", "no key", "damaged", "untried", "unavailable"]


class Protection(NamedTuple):
    """What protects a value, and whether it opened. Objects that are alike in this are counted together."""

    provider: str
    outcome: Readability
    problem: str = ""
    key_id: str = ""
    transit_version: int | None = None  # For a DEK that vault-kubernetes-kms wrapped.
    sealed_to: str | None = None  # The fingerprint of the recovery key that covers it.
    code: Code = Code.NONE  # Of the problem.
    fix: str = ""  # The backend's own advice, with which the problem ends.

    @property
    def ours(self) -> bool:
        """Whether it is in a form that kmsplugin opens."""
        return self.transit_version is not None or keyid.parse(self.key_id) is not None


_PLAINTEXT = Protection(IDENTITY.name, "opens")
UNWRAPPING = Protection("", "untried")


class Opener:
    """Unwraps each distinct DEK once. Its memory grows with the DEKs, and not with the objects."""

    def __init__(self, unwrap: Unwrap | None = None, keys: Mapping[str, bytes] | None = None) -> None:
        """Without `unwrap`, it only tells what protects a value.

        `keys` are those of aescbc, aesgcm and secretbox, by fingerprint.
        """
        self._unwrap = unwrap
        self._keys = keys or {}
        self._deks: dict[tuple[str, bytes], tuple[Protection, bytes | None]] = {}
        self._unwrapping: dict[tuple[str, bytes], Future[tuple[Protection, bytes | None]]] = {}
        self._key_ids: set[tuple[str, str]] = set()
        self._unavailable: dict[tuple[str, str], Unavailable] = {}

    @property
    def deks(self) -> int:
        """How many distinct DEKs of kmsplugin's it has met."""
        return len({record for (_, record), (protection, _) in self._deks.items() if protection.ours})

    def open(
        self, etcd_key: bytes, value: bytes, providers: Sequence[Provider], pool: Executor | None = None
    ) -> tuple[Protection, bytes | None]:
        """Gives the object's bytes too, if it opens. `providers` are those that the file has for its resource.

        With a `pool`, it may start to unwrap the DEK there and return UNWRAPPING. Ask again later, without the pool.
        """
        name = values.provider_name(value)
        if name == IDENTITY.name:
            return _PLAINTEXT, value
        if name.startswith(KMS_V2):
            return self._open_kms(name, etcd_key, value, providers, pool)
        protection = Protection(name, "untried")
        for provider in providers:
            if value.startswith(provider.mark) and (key := self._keys.get(provider.fingerprint)):
                try:
                    return Protection(provider.name, "opens"), values.open_with_key(provider, key, value, etcd_key)
                except BadCiphertext as error:
                    protection = Protection(provider.name, "no key", str(error))
        return protection, None

    def _open_kms(
        self, name: str, etcd_key: bytes, value: bytes, providers: Sequence[Provider], pool: Executor | None
    ) -> tuple[Protection, bytes | None]:
        try:
            record = values.kms_record(value)
        except BadCiphertext as error:
            return Protection(name, "damaged", str(error)), None
        data, record.data = record.data, b""
        slot = name, record.SerializeToString(deterministic=True)
        if (known := self._deks.get(slot)) is None:
            wrapped = WrappedDek(record.key_id, record.wrapped_dek, dict(record.annotations))
            provider = next((each for each in providers if each.name == name), None)
            # The first DEK of a key id goes alone. It shows whether the backend answers at all, and with the
            # hierarchy it unwraps the intermediate key for all the others.
            if pool and self._unwrap and (name, wrapped.key_id) in self._key_ids:
                if slot not in self._unwrapping:
                    self._unwrapping[slot] = pool.submit(self._open_dek, name, wrapped, provider)
                return UNWRAPPING, None
            # An HSM takes one call at a time, so more would only keep the apiserver waiting.
            if not wrapped.key_id.startswith("pkcs11:"):
                self._key_ids.add((name, wrapped.key_id))
            begun = self._unwrapping.pop(slot, None)
            known = self._deks[slot] = begun.result() if begun else self._open_dek(name, wrapped, provider)
        protection, dek = known
        if dek is None:
            return protection, None
        try:
            return protection, values.open_with_dek(dek, record.dek_type, data, etcd_key)
        except BadCiphertext as error:
            return protection._replace(outcome="damaged", problem=str(error), code=error.code), None

    def _open_dek(self, name: str, wrapped: WrappedDek, provider: Provider | None) -> tuple[Protection, bytes | None]:
        def ending(outcome: Readability, error: KmsError | None = None) -> Protection:
            version, sealed_to = wrapped.plain_transit_version(), recovery.sealed_to(wrapped)
            protection = Protection(name, outcome, "", wrapped.key_id, version, sealed_to)
            return protection._replace(problem=str(error), code=error.code, fix=error.fix) if error else protection

        if problem := self._unavailable.get((name, wrapped.key_id)):
            return ending("unavailable", problem), None
        try:
            dek = self._unwrap(provider, wrapped) if self._unwrap else None
        except BadCiphertext as error:
            return ending("damaged", error), None
        except UnknownKey as error:
            return ending("no key", error), None
        except Unavailable as error:
            # The id's other DEKs would each wait for the same answer.
            self._unavailable[name, wrapped.key_id] = error
            return ending("unavailable", error), None
        return ending("untried" if dek is None else "opens"), dek
