"""Makes and audits keys on a token. Nothing here deletes one."""

from collections.abc import Iterator
from typing import NoReturn

from kmsplugin.daemon.backends.pkcs11.backend import Pkcs11Backend
from kmsplugin.daemon.backends.pkcs11.wire import label_of
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.trial import round_trip
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import find_version

_GENERATE_TIMEOUT = 300.0  # A TPM can take minutes to find an RSA key.
_RISKS = {
    "PRIVATE": "is usable without login",
    "SENSITIVE": "is not sensitive, so its value can be read",
    "EXTRACTABLE": "is extractable",
}


class Pkcs11Admin(Pkcs11Backend):
    """A token's keys, for an operator's commands."""

    fix = "docs/pkcs11.md explains how to set up the token"
    copied_by_hand = False

    def init(self) -> Kek:
        if found := self._token_keys():
            raise KmsError(f"{found[-1].label} is on the token; `kmsplugin key rotate` adds a version")
        return self._generate(1, self._config.key_type or "aes")

    def rotate(self, *, stage: bool) -> Kek:
        found = self._token_keys()
        if not found:
            raise KmsError(f"no such key: {self._config.key}; `kmsplugin key init` makes the first")
        if stage and self._config.active_version is None:
            raise KmsError(f"to stage a key, first set active_version = {found[-1].version} on every node")
        return self._generate(found[-1].version + 1, self._next_type())

    def prove_rotation(self, age: float) -> None:
        self._worker.call("prove_generation", self._next_type())

    def activate(self, version: int | None) -> NoReturn:
        raise KmsError("on a token, raise or remove active_version in the config, then reload the daemon")

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        return (kek,)

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        # One key on a token has an id for each `fingerprint` setting, so its label decides.
        parsed = keyid.parse(key_id)
        return next(
            (kek for kek in keks if parsed and (parsed.backend, parsed.version) == (self.name, kek.version)), None
        )

    def retire(self, kek: Kek) -> str:
        return (
            f"Nothing was changed. The key labelled {label_of(self._config.key, kek.version)} on token "
            f"{self._token_name} can now be removed: back it up, then remove it with the vendor's tools."
        )

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        for label, attribute in self._worker.call("risks"):
            yield Finding(
                "warning",
                "key settings",
                f"{label} {_RISKS[attribute]}",
                "`kmsplugin rotate-keys` moves to a protected key; then retire this one",
            )

    def _next_type(self) -> str:
        like_the_last = next((key.key_type for key in reversed(self._token_keys()) if key.key_type), "aes")
        return self._config.key_type or like_the_last

    def _generate(self, version: int, key_type: str) -> Kek:
        self._worker.call("generate", version, key_type, fresh=True, timeout=_GENERATE_TIMEOUT)
        kek = find_version(self.list_keys().keys, version)
        try:
            round_trip(self, kek)  # Some tokens make keys that they cannot use.
        except KmsError as error:
            label, other_type = label_of(self._config.key, version), "rsa-3072" if key_type == "aes" else "aes"
            raise KmsError(
                f"the token made the key {label}, but cannot use it: {error}. Nothing is encrypted with it. Correct "
                f'that, or remove the key with the vendor\'s tools and set key_type = "{other_type}"'
            ) from None
        return kek
