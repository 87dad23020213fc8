"""Makes, rotates, retires and audits a transit key, as far as the token allows."""

import re
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import quote, urlsplit

from kmsplugin.backends.vault.backend import VaultBackend
from kmsplugin.backends.vault.connection import Reply
from kmsplugin.config.schema import JwtAuth
from kmsplugin.core.backend import Kek
from kmsplugin.core.errors import Denied, KmsError
from kmsplugin.core.keyadmin import Finding, find_id

_NO_STAGING = "Vault needs no staging: every node sees a new version as soon as it is made"
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|::1")
# Service names, and the default Service ranges of kubeadm (10.96/12) and of k3s and RKE2 (10.43/16).
_IN_CLUSTER = re.compile(r".*\.svc(\..*)?|.*\.cluster\.local\.?|10\.(9[6-9]|10[0-9]|11[01]|43)\.[0-9]+\.[0-9]+")
_NEW_KEY = "this cannot be turned off: make a new key, put it first and run `kmsplugin reencrypt`"


class VaultAdmin(VaultBackend):
    copied_by_hand = False

    def init(self) -> Kek:
        if self._read_key() is not None:
            raise KmsError(f"{self._path('keys')} exists; `kmsplugin key rotate` adds a version")
        self._require(self._transit("create_key", key_type="aes256-gcm96"), "")
        return self.list_keys().require_active()

    def rotate(self, *, stage: bool) -> Kek:
        if stage:
            raise KmsError(_NO_STAGING)
        self.list_keys().require_active()
        self._require(self._transit("rotate_key", repeatable=False), "/rotate")
        return self.list_keys().require_active()

    def activate(self, version: int | None) -> NoReturn:
        raise KmsError(f"{_NO_STAGING}, and the newest writes")

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        return tuple(other for other in self.list_keys().keys if other.version <= kek.version)

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        return find_id(keks, key_id) or next((kek for kek in keks if kek.version == transit_version), None)

    def retire(self, kek: Kek) -> str:
        data = self._read_key()
        if data is None or kek.id not in {listed.id for listed in self._keks(data)}:
            raise KmsError(f"Vault no longer has {kek.id}")
        floor, before = kek.version + 1, data.get("min_decryption_version", 1)
        settings = {"min_decryption_version": floor}
        if 0 < data["min_encryption_version"] < floor:
            settings["min_encryption_version"] = floor  # Vault refuses it lower than the other.
        path = f"{self._path('keys')}/config"
        self._require(self._login.send(lambda adapter: adapter.post(f"/v1/{quote(path)}", json=settings)), "/config")
        return (
            f"Raised min_decryption_version to {floor}. To undo it: vault write {path} min_decryption_version={before}"
        )

    def audit(self) -> Iterator[Finding]:
        yield from self._audit_address()
        data = self._read_key() or {}
        for setting, mend in (
            ("exportable", _NEW_KEY),
            ("allow_plaintext_backup", _NEW_KEY),
            ("deletion_allowed", f"vault write {self._path('keys')}/config deletion_allowed=false"),
        ):
            if data.get(setting):
                yield Finding("warning", "key settings", f"{self._path('keys')} has {setting} set", mend)
        yield from self._audit_rights()

    def _audit_address(self) -> Iterator[Finding]:
        address = urlsplit(self._connection.address)
        host = address.hostname or ""
        if address.scheme == "http":
            mend = "use https://, unless this is a Vault Proxy on this node" if _LOOPBACK.fullmatch(host) else ""
            yield Finding(
                "warning", "address", "plain HTTP shows DEKs and the token to the network", mend or "use https://"
            )
        if _IN_CLUSTER.fullmatch(host):
            yield Finding(
                "warning",
                "address",
                f"{host} looks like a Service inside the cluster, which cannot start without this daemon",
                "use a Vault that runs outside this cluster",
            )
        auth = self._config.auth
        if isinstance(auth, JwtAuth) and "serviceaccount" in str(auth.jwt_file):
            yield Finding(
                "warning",
                "login",
                "a service account token comes from the apiserver, which waits for this daemon",
                "use AppRole, a certificate or a JWT from another issuer",
            )

    def _audit_rights(self) -> Iterator[Finding]:
        risks = {
            self._path("encrypt"): ("create keys", {"create"}),
            self._path("keys"): ("create or delete keys", {"create", "update", "delete"}),
            f"{self._path('keys')}/config": ("change the key's settings", {"update"}),
            f"{self._path('keys')}/trim": ("destroy old versions", {"update"}),
        }
        mend = "give the daemon deploy/vault-policy.hcl alone, and pass --token-file to `key` commands"
        reply = self._login.send(lambda adapter: adapter.post("/v1/sys/capabilities-self", json={"paths": [*risks]}))
        if not reply.ok:
            yield Finding("warning", "token", "the token may not list its own rights, so they are unchecked", mend)
            return
        rights = reply.body.get("data") or reply.body
        found = [f"{what} ({path})" for path, (what, risky) in risks.items() if {*rights[path]} & {*risky, "root"}]
        if found:
            yield Finding("warning", "token", f"the daemon's token may {', '.join(found)}", mend)

    def _require(self, reply: Reply, suffix: str) -> None:
        try:
            self._data(reply, "keys", suffix=suffix)
        except Denied as error:
            raise Denied(f"{error}, or pass an operator's token with --token-file") from None
