"""Makes, rotates, retires and audits a transit key, as far as the token allows."""

import fnmatch
import re
import time
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from kmsplugin.daemon.backends.vault.backend import Description, TransitKey, VaultBackend
from kmsplugin.daemon.backends.vault.connection import Call
from kmsplugin.daemon.config.schema import JwtAuth, TokenAuth, VaultConfig
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import BackendReport
from kmsplugin.daemon.errors import Denied, KmsError
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import find_id

_NO_STAGING = "Vault needs no staging: every node sees a new version as soon as it is made"
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|::1")
# Service names, and the default Service ranges of kubeadm (10.96/12) and of k3s and RKE2 (10.43/16).
_IN_CLUSTER = re.compile(r".*\.svc(\..*)?|.*\.cluster\.local\.?|10\.(9[6-9]|10[0-9]|11[01]|43)\.[0-9]+\.[0-9]+")
_STANDBY_TIMEOUT = 10.0
_USES_OF_A_ROTATION = 10  # A rotation reads the key several times, and a dry run as often.
_OPERATORS_LOGIN = "set operator_auth or pass --token-file, with the rights in deploy/vault-operator-policy.hcl"
_NEW_KEY = "this cannot be turned off: make a key with another name, and move to it as docs/migration.md shows"


class _PathRule(Struct):
    """The parts of a policy's rule that deny a call although the token has the capability."""

    required_parameters: list[str] = []
    min_wrapping_ttl: int = 0


class _Policies(Struct):
    exact_paths: dict[str, _PathRule] = {}
    glob_paths: dict[str, _PathRule] = {}


class VaultAdmin(VaultBackend):
    """A transit key, for an operator's commands."""

    fix = "docs/vault.md explains how to set up Vault, and deploy/vault-policy.hcl has the rights that the daemon needs"
    copied_by_hand = False

    def init(self) -> Kek:
        if self._read_key() is not None:
            raise KmsError(f"{self._path('keys')} exists; `kmsplugin key rotate` adds a version")
        self._change("", lambda client: client.secrets.transit.create_key(key_type="aes256-gcm96", **self._which))
        return self._newer_than(0)

    def rotate(self, *, stage: bool) -> Kek:
        if stage:
            raise KmsError(_NO_STAGING)
        before = self.list_keys().require_active()
        self._change("/rotate", lambda client: client.secrets.transit.rotate_key(**self._which))
        return self._newer_than(before.version)

    def prove_rotation(self, age: float) -> None:
        if (key := self._read_key()) and 0 < key.auto_rotate_period < age:
            return
        if key and key.imported_key and not key.imported_key_allow_rotation:
            fix = "import a new version with Vault's own tools, and then run `kmsplugin reencrypt --all`"
            raise KmsError(f"{self._path('keys')} was imported, and Vault may not rotate it", fix)
        self._prove_right(f"{self._path('keys')}/rotate")

    def _prove_right(self, path: str) -> None:
        if (rights := self._rights_to([path])) is None:
            message = f"the token may not list its own rights, so it is not known that it may update {path}"
            raise KmsError(message, _OPERATORS_LOGIN)
        if not rights[path] & {"update", "root"}:
            raise KmsError(f"the token may not update {path}", _OPERATORS_LOGIN)
        if (rule := self._rule_for(path)).required_parameters or rule.min_wrapping_ttl:
            message = f"the token's policy allows {path} only with required_parameters or min_wrapping_ttl"
            raise KmsError(message, _OPERATORS_LOGIN)
        token = self.login.token if self.login and isinstance(self._config.auth, TokenAuth) else None
        if token and token.uses < _USES_OF_A_ROTATION:
            raise KmsError("the token has too few uses left for a rotation", "give one with no limit on its uses")

    def _rule_for(self, path: str) -> _PathRule:
        """An empty one if the token may not read its merged policies, which Vault's default policy allows."""
        reply = self._send(lambda client: client.adapter.get("/v1/sys/internal/ui/resultant-acl"), optional=True)
        policies = reply.part("data", _Policies) if reply.ok else _Policies()
        globs = (each for each in policies.glob_paths if fnmatch.fnmatchcase(path, each.replace("+", "*") + "*"))
        return policies.exact_paths.get(path) or policies.glob_paths.get(max(globs, key=len, default="-"), _PathRule())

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

        def configure(**setting: int) -> None:
            self._change(
                "/config", lambda client: client.secrets.transit.update_key_configuration(**setting, **self._which)
            )

        if 0 < data.min_encryption_version < floor:
            # Vault refuses it lower than the other, and hvac refuses to set both to one value in one call.
            configure(min_encryption_version=floor)
        configure(min_decryption_version=floor)
        return f"Raised min_decryption_version to {floor}. To undo it: {self.how_to_bring_back(before)}"

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        for address in self._connection.addresses:
            yield from _audit_address(address)
        yield from self._audit_login()
        described = self._description()
        if described.secret_id_is_hidden:
            message = "the daemon may not look up its secret id, so nothing warns of its expiry or its last uses"
            yield Finding("warning", "login", message, "add the rule for secret-id/lookup in deploy/vault-policy.hcl")
        for setting, fix in (
            ("exportable", _NEW_KEY),
            ("allow_plaintext_backup", _NEW_KEY),
            ("deletion_allowed", f"vault write {self._path('keys')}/config deletion_allowed=false"),
        ):
            if getattr(described.key, setting, False):
                yield Finding("warning", "key settings", f"{self._path('keys')} has {setting} set", fix)
        yield from self._audit_rights(described.rights, hierarchy)

    def _audit_login(self) -> Iterator[Finding]:
        auth = self._config.auth
        if isinstance(auth, JwtAuth) and "serviceaccount" in str(auth.jwt_file):
            yield Finding(
                "warning",
                "login",
                "a service account token comes from the apiserver, which waits for this daemon",
                "use AppRole, a certificate or a JWT from another issuer",
            )

    def _audit_rights(self, rights: dict[str, set[str]] | None, hierarchy: bool) -> Iterator[Finding]:
        risks = {
            self._path("encrypt"): ("create keys", {"create"}),
            self._path("keys"): ("create or delete keys", {"create", "update", "delete"}),
            f"{self._path('keys')}/config": ("change the key's settings", {"update"}),
            f"{self._path('keys')}/trim": ("destroy old versions", {"update"}),
        }
        fix = "give the daemon deploy/vault-policy.hcl alone, and pass --token-file to `key` commands"
        if rights is None:
            yield Finding("warning", "token", "the token may not list its own rights, so they are unchecked", fix)
            return
        found = [f"{what} ({path})" for path, (what, risky) in risks.items() if rights[path] & {*risky, "root"}]
        if found:
            yield Finding("warning", "token", f"the daemon's token may {', '.join(found)}", fix)
        if not hierarchy and "update" in rights[self._path("hmac")]:
            message = f"the token may use {self._path('hmac')}, which only the key hierarchy needs"
            yield Finding(
                "warning", "token", message, "write deploy/vault-policy.hcl again, which leaves that right out"
            )

    def _change(self, suffix: str, call: Call) -> None:
        if not (reply := self._send(call, repeatable=False)).ok:
            error = reply.failure(f"update {self._path('keys')}{suffix}")
            raise Denied(error.cause, _OPERATORS_LOGIN) if isinstance(error, Denied) else error

    def _newer_than(self, version: int) -> Kek:
        """A standby may not list what the leader has just made."""
        deadline = time.monotonic() + _STANDBY_TIMEOUT
        while (kek := self.list_keys().active) is None or kek.version <= version:
            if time.monotonic() > deadline:
                raise KmsError("Vault made the key, but does not list it yet; see `kmsplugin key list`")
            time.sleep(0.2)
        return kek


class VaultThroughDaemon(VaultAdmin):
    """The key as the running daemon sees it. A command that used the daemon's login would spend it, or lock it."""

    def __init__(self, config: VaultConfig, daemon: DaemonClient, report: BackendReport) -> None:
        super().__init__(config)
        self._daemon, self.report = daemon, report

    def _description(self) -> Description:
        return msgspec.json.decode(self._daemon.describe(self.report.settings_digest), type=Description)

    def _read_key(self) -> TransitKey | None:
        return self._description().key

    def _send(self, call: Call, *, optional: bool = False, repeatable: bool = True) -> NoReturn:
        raise Denied("changing the key takes an operator's login, since the daemon's is its own", _OPERATORS_LOGIN)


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
