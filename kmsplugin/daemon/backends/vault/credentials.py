"""What the daemon logs in to Vault with, and what Vault's answers about it mean."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from kmsplugin.daemon.backends.vault.connection import Call
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import AppRoleAuth, CertAuth, JwtAuth, LoginAuth, UserpassAuth
from kmsplugin.daemon.errors import LoginRejected, Unavailable, failing_as
from kmsplugin.daemon.files import Secret, read_secret, read_text

_WRAPPING_TOKEN = re.compile(r"(hvs|s)\.[\w.-]{24,}|\{.*wrap.*")
# Vault tells its reasons for rejecting a login apart only in words. The first that matches counts.
_REJECTIONS = (
    (
        "^permission denied$",
        Code.LOGIN_FORBIDDEN,
        ": the role or user is locked after failed logins, is bound to other addresses or has a disabled entity, "
        "or there is no such mount in this namespace",
    ),
    (
        "invalid (role or )?secret id",
        Code.SECRET_ID_UNUSABLE,
        ": the secret id has expired, is used up or was destroyed, or an id is wrong",
    ),
    ("CIDR restrictions on the role", Code.ADDRESS_NOT_ALLOWED, ""),
    ("missing secret_id", Code.SECRET_ID_REQUIRED, ""),
    ("secret[ _]id", Code.SECRET_ID_UNUSABLE, ""),
    ("certificate has expired", Code.CLIENT_CERTIFICATE_OUT_OF_DATE, ""),
    ("token is expired", Code.JWT_EXPIRED, ""),
    ("MFA", Code.LOGIN_NEEDS_MFA, ""),
)


@dataclass(frozen=True)
class Credential:
    """The call that logs in, and what it sends from files. That differs once those have changed."""

    log_in: Call
    secrets: tuple[Secret, ...]


def read_credential(auth: LoginAuth) -> Credential:
    match auth:
        case AppRoleAuth():
            role = (
                read_secret(auth.role_id_file, "role id file") if auth.role_id_file else _constant(auth.role_id or "")
            )
            secret = _read_secret_id(auth.secret_id_file) if auth.secret_id_file else _constant("")
            return Credential(
                lambda client: client.auth.approle.login(role.value, secret.value or None, False, auth.mount),
                (role, secret),
            )
        case JwtAuth():
            jwt = read_secret(auth.jwt_file, "JWT file")
            return Credential(lambda client: client.auth.jwt.jwt_login(auth.role, jwt.value, False, auth.mount), (jwt,))
        case UserpassAuth():
            password = read_secret(auth.password_file, "password file")
            # hvac escapes the parts of every path but this one.
            user, mount = quote(auth.username), quote(auth.mount)
            return Credential(
                lambda client: client.auth.userpass.login(user, password.value, False, mount), (password,)
            )
        case CertAuth():
            # hvac's own call hands the files to requests. Here the session already presents the certificate.
            path, certificate = (
                f"/v1/auth/{quote(auth.mount)}/login",
                _constant(read_text(auth.cert_file, "certificate")),
            )
            return Credential(lambda client: client.login(path, False, json={"name": auth.role or ""}), (certificate,))


def spends_a_use(auth: object) -> bool:
    """Whether each login may take one of a limited number."""
    return isinstance(auth, AppRoleAuth) and auth.secret_id_file is not None


@failing_as(Code.TOKEN_UNUSABLE)
def read_token(path: Path) -> Secret:
    file = read_secret(path, "token file")
    if not file.value.isascii() or not set(file.value).isdisjoint(" \"'`{") or file.value.startswith("VAULT_TOKEN="):
        raise Unavailable(f"token file {path} must hold the bare token, with no quotes or other text")
    return file


def why_rejected(reply: Reply, auth: LoginAuth, credential: Credential) -> LoginRejected:
    """Vault's own words, and the causes that they cannot tell apart."""
    why = reply.errors or "no token came back; is MFA required?"
    for secret in filter(None, (each.value for each in credential.secrets)):
        why = why.replace(secret, "...")
    known = ((code, more) for pattern, code, more in _REJECTIONS if re.search(pattern, why, re.IGNORECASE))
    code, more = next(known, (Code.LOGIN_REJECTED, ""))
    return LoginRejected(f"denied: Vault rejected the login at auth/{auth.mount} ({why}{more})", code=code)


@failing_as(Code.SECRET_ID_UNUSABLE)
def _read_secret_id(path: Path) -> Secret:
    secret = read_secret(path, "secret id file")
    if _WRAPPING_TOKEN.fullmatch(secret.value):
        raise Unavailable(
            f"secret id file {path} holds a response-wrapped secret id, which opens only once. The daemon keeps "
            "nothing on disk, so it could not start a second time",
            code=Code.SECRET_ID_WRAPPED,
        )
    return secret


def _constant(value: str) -> Secret:
    return Secret(value, (0, 0, 0, 0))
