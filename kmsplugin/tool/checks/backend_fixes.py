"""The command that fixes each known failure of a backend. A word in capitals is for the operator to fill in."""

import re
from collections.abc import Iterator
from shlex import quote

from kmsplugin.daemon.config.schema import (
    AppRoleAuth,
    BackendConfig,
    CertAuth,
    JwtAuth,
    LocalConfig,
    LoginAuth,
    Pkcs11Config,
    TokenAuth,
    VaultConfig,
)

_READ_AGAIN = "The daemon reads the file again by itself"


def fix_for(config: BackendConfig, cause: str, otherwise: str) -> str:
    return next((fix for pattern, fix in _fixes(config) if re.search(pattern, cause)), otherwise)


def _fixes(config: BackendConfig) -> Iterator[tuple[str, str]]:
    match config:
        case LocalConfig():
            keyring, aside = quote(str(config.keyring)), quote(f"{config.keyring}.damaged")
            yield (
                "Permission denied",
                f"give it to the daemon's user: `chown kmsplugin: {keyring} && chmod 600 {keyring}`",
            )
            yield (
                "is damaged|is not UTF-8|holds zero bytes",
                f"run `mv --backup=numbered {keyring} {aside} && kmsplugin key import BACKUP`, with a backup of the "
                "keyring or another node's `kmsplugin key export`",
            )
        case Pkcs11Config():
            yield (
                "wrong PIN",
                f"run `cat > {quote(str(config.pin_file))}`, type the right PIN, and press Ctrl-D. {_READ_AGAIN}",
            )
            yield (
                "no longer decrypts",
                "put the old key back on the token, under its label and id, with the vendor's tool",
            )
        case VaultConfig():
            yield from _vault_fixes(config)


def _vault_fixes(config: VaultConfig) -> Iterator[tuple[str, str]]:
    more_time = "To buy time, raise outage_grace and run `systemctl reload kmsplugin`"
    yield "is sealed", f"run `vault operator unseal`. {more_time}"
    yield (
        "cannot reach|no answer",
        f"bring Vault or the network back, until `vault status` works on this node. {more_time}",
    )
    if certificate := next(iter(config.client_pair.values()), None):
        yield (
            "client certificate in .* (has expired|is not valid)|rejected the login.*certificate has expired",
            f"renew it, and run `cp NEW_CERTIFICATE {quote(str(certificate))}`, "
            f"with its key if that is new too. {_READ_AGAIN}",
        )
    yield "certificate at .* is out of date", "renew the server's own certificate, or correct this node's clock"
    if config.ca_file:
        yield "check ca_file", f"run `cp VAULTS_CA {quote(str(config.ca_file))}`. {_READ_AGAIN}"
    yield (
        "may not ",
        "run `vault policy write kmsplugin deploy/vault-policy.hcl`, with your mount and key in that file. "
        "If the policy was right, add this node to the role's token_bound_cidrs, or enable the token's entity",
    )
    yield "rate limit quota", "raise or remove that quota in Vault; `vault list sys/quotas/rate-limit` names it"
    if isinstance(auth := config.auth, TokenAuth):
        command = "vault token create -orphan -policy=kmsplugin -field=token"
        yield "token is expired|token file", f"run `{command} > {quote(str(auth.token_file))}`. {_READ_AGAIN}"
    elif isinstance(auth, LoginAuth):
        yield from _login_fixes(auth)


def _login_fixes(auth: LoginAuth) -> Iterator[tuple[str, str]]:
    role = f"{quote(f'auth/{auth.mount}')}/role/ROLE"
    yield (
        "is locked",
        "if `vault read sys/locked-users` lists it, run `vault write -f sys/locked-users/ACCESSOR/unlock/ALIAS` "
        "with what that shows. Otherwise check its token_bound_cidrs, its entity, "
        "and `mount` and `namespace` in `auth`",
    )
    if isinstance(auth, AppRoleAuth) and auth.secret_id_file:
        file = quote(str(auth.secret_id_file))
        yield (
            "response-wrapped",
            f"run `id=$(VAULT_TOKEN=$(cat {file}) vault unwrap -field=secret_id) && echo $id > {file}`. "
            'Or have Vault Agent unwrap it and log in, and set method = "agent"',
        )
        yield (
            "CIDR restrictions on the role",
            f"run `vault write {role} secret_id_bound_cidrs=CIDRS && touch {file}`, "
            "with this node's address among them",
        )
        yield "secret[ _](id|ID)", f"run `vault write -f -field=secret_id {role}/secret-id > {file}`. {_READ_AGAIN}"
    elif isinstance(auth, AppRoleAuth):
        yield "missing secret_id", "this role needs a secret id, so set secret_id_file in `auth`"
        yield "rejected the login", "correct role_id, or the role's secret_id_bound_cidrs, and restart the daemon"
    elif isinstance(auth, JwtAuth):
        yield "token is expired", f"have its issuer write a new JWT to {auth.jwt_file}. {_READ_AGAIN}"
        yield (
            "rejected the login",
            f"compare the JWT in {auth.jwt_file} with what `vault read {role}` shows, and correct either",
        )
    elif isinstance(auth, CertAuth):
        certs = quote(f"auth/{auth.mount}/certs/{auth.role or 'ROLE'}")
        yield (
            "rejected the login",
            f"give {auth.cert_file} a certificate with the CA and names that `vault read {certs}` shows",
        )
    yield "MFA", "exempt this login from MFA in Vault, since no person is there to answer"
    yield "rejected the login", f"write a working credential to the file that `auth` names. {_READ_AGAIN}"
