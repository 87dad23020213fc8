"""Makes, rotates, retires and audits a transit key, as far as the token allows."""

import re
import time
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import urlsplit

from hvac.api.secrets_engines import Transit

from kmsplugin.daemon.backends.vault.backend import VaultBackend
from kmsplugin.daemon.backends.vault.connection import Adapter
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.config.schema import JwtAuth
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import Denied, KmsError
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import find_id

_NO_STAGING = "Vault needs no staging: every node sees a new version as soon as it is made"
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|::1")
# Service names, and the default Service ranges of kubeadm (10.96/12) and of k3s and RKE2 (10.43/16).
_IN_CLUSTER = re.compile(r".*\.svc(\..*)?|.*\.cluster\.local\.?|10\.(9[6-9]|10[0-9]|11[01]|43)\.[0-9]+\.[0-9]+")
_STANDBY_TIMEOUT = 10.0
_NEW_KEY = "this cannot be turned off: make a new key, put it first and run `kmsplugin reencrypt`"


class VaultAdmin(VaultBackend):
    """A transit key, for an operator's commands."""

    fix = "docs/vault.md explains how to set up Vault, and deploy/vault-policy.hcl has the rights that the daemon needs"
    copied_by_hand = False

    def init(self) -> Kek:
        if self._read_key() is not None:
            raise KmsError(f"{self._path('keys')} exists; `kmsplugin key rotate` adds a version")
        self._require("", self._transit.create_key(key_type="aes256-gcm96", **self._which))
        return self._newer_than(0)

    def rotate(self, *, stage: bool) -> Kek:
        if stage:
            raise KmsError(_NO_STAGING)
        before = self.list_keys().require_active()
        self._require("/rotate", Transit(Adapter(self._login.send, repeatable=False)).rotate_key(**self._which))
        return self._newer_than(before.version)

    def prove_rotation(self, age: float) -> None:
        if (key := self._read_key()) and 0 < key.auto_rotate_period < age:
            return
        path = f"{self._path('keys')}/rotate"
        fix = "set operator_auth or pass --token-file, with the rights in deploy/vault-operator-policy.hcl"
        if (rights := self._rights_to([path])) is None:
            raise KmsError(f"the token may not list its own rights, so it is not known that it may update {path}", fix)
        if not rights[0] & {"update", "root"}:
            raise KmsError(f"the token may not update {path}", fix)

    def activate(self, version: int | None) -> NoReturn:
        raise KmsError(f"{_NO_STAGING}, and the newest version encrypts")

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        return tuple(other for other in self.list_keys().keys if other.version <= kek.version)

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        return find_id(keks, key_id) or next((kek for kek in keks if kek.version == transit_version), None)

    def retire(self, kek: Kek) -> str:
        data = self._read_key()
        if data is None or kek.id not in {listed.id for listed in self._keks(data)}:
            raise KmsError(f"Vault no longer has {kek.id}")
        floor, before = kek.version + 1, data.min_decryption_version
        configure = self._transit.update_key_configuration
        if 0 < data.min_encryption_version < floor:
            # Vault refuses it lower than the other, and hvac refuses to set both to one value in one call.
            self._require("/config", configure(min_encryption_version=floor, **self._which))
        self._require("/config", configure(min_decryption_version=floor, **self._which))
        return f"Raised min_decryption_version to {floor}. To undo it: {self.how_to_bring_back(before)}"

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        for address in self._connection.addresses:
            yield from _audit_address(address)
        yield from self._audit_login()
        data = self._read_key()
        for setting, fix in (
            ("exportable", _NEW_KEY),
            ("allow_plaintext_backup", _NEW_KEY),
            ("deletion_allowed", f"vault write {self._path('keys')}/config deletion_allowed=false"),
        ):
            if getattr(data, setting, False):
                yield Finding("warning", "key settings", f"{self._path('keys')} has {setting} set", fix)
        yield from self._audit_rights(hierarchy)

    def _audit_login(self) -> Iterator[Finding]:
        auth = self._config.auth
        if isinstance(auth, JwtAuth) and "serviceaccount" in str(auth.jwt_file):
            yield Finding(
                "warning",
                "login",
                "a service account token comes from the apiserver, which waits for this daemon",
                "use AppRole, a certificate or a JWT from another issuer",
            )

    def _audit_rights(self, hierarchy: bool) -> Iterator[Finding]:
        risks = {
            self._path("encrypt"): ("create keys", {"create"}),
            self._path("keys"): ("create or delete keys", {"create", "update", "delete"}),
            f"{self._path('keys')}/config": ("change the key's settings", {"update"}),
            f"{self._path('keys')}/trim": ("destroy old versions", {"update"}),
        }
        fix = "give the daemon deploy/vault-policy.hcl alone, and pass --token-file to `key` commands"
        rights = self._rights_to([*risks, self._path("hmac")])
        if rights is None:
            yield Finding("warning", "token", "the token may not list its own rights, so they are unchecked", fix)
            return
        found = [
            f"{what} ({path})"
            for (path, (what, risky)), has in zip(risks.items(), rights, strict=False)
            if has & {*risky, "root"}
        ]
        if found:
            yield Finding("warning", "token", f"the daemon's token may {', '.join(found)}", fix)
        if not hierarchy and "update" in rights[-1]:
            message = f"the token may use {self._path('hmac')}, which only the key hierarchy needs"
            yield Finding(
                "warning", "token", message, "write deploy/vault-policy.hcl again, which leaves that right out"
            )

    def _require(self, suffix: str, reply: Reply) -> None:
        if not reply.ok:
            error = reply.failure(f"update {self._path('keys')}{suffix}")
            raise (
                Denied(f"{error}, or pass an operator's token with --token-file")
                if isinstance(error, Denied)
                else error
            )

    def _newer_than(self, version: int) -> Kek:
        """A standby may not list what the leader has just made."""
        deadline = time.monotonic() + _STANDBY_TIMEOUT
        while (kek := self.list_keys().active) is None or kek.version <= version:
            if time.monotonic() > deadline:
                raise KmsError("Vault made the key, but does not list it yet; see `kmsplugin key list`")
            time.sleep(0.2)
        return kek


def _audit_address(text: str) -> Iterator[Finding]:
    address = urlsplit(text)
    host = address.hostname or ""
    if address.scheme == "http":
        fix = "use https://, unless this is a Vault Proxy on this node" if _LOOPBACK.fullmatch(host) else ""
        yield Finding("warning", "address", "plain HTTP shows DEKs and the token to the network", fix or "use https://")
    if _IN_CLUSTER.fullmatch(host):
        yield Finding(
            "warning",
            "address",
            f"{host} looks like a Service inside the cluster, which cannot start without this daemon",
            "use a Vault that runs outside this cluster",
        )
