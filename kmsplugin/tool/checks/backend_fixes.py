"""The command that fixes each known failure of a backend. A word in capitals is for the operator to fill in."""

from shlex import quote

from kmsplugin.daemon.codes import Code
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
_MORE_TIME = "To buy time, raise outage_grace and run `systemctl reload kmsplugin`"
_NEW_SECRET_ID = (Code.SECRET_ID_UNUSABLE, Code.SECRET_ID_RUNNING_OUT)


def fix_for(config: BackendConfig, code: Code) -> str:
    """Empty if no command is known."""
    match config:
        case LocalConfig():
            return _for_keyring(config, code)
        case Pkcs11Config():
            return _for_token(config, code)
        case VaultConfig():
            return _for_vault(config, code)
    return ""


def _for_keyring(config: LocalConfig, code: Code) -> str:
    keyring, aside = quote(str(config.keyring)), quote(f"{config.keyring}.damaged")
    match code:
        case Code.KEYRING_FORBIDDEN:
            return f"give it to the daemon's user: `chown kmsplugin: {keyring} && chmod 600 {keyring}`"
        case Code.KEYRING_DAMAGED:
            return (
                f"run `mv --backup=numbered {keyring} {aside} && kmsplugin key import --keyring {keyring} BACKUP`, "
                "with a backup of the keyring or another node's `kmsplugin key export`"
            )
    return ""


def _for_token(config: Pkcs11Config, code: Code) -> str:
    match code:
        case Code.WRONG_PIN:
            return f"run `cat > {quote(str(config.pin_file))}`, type the right PIN, and press Ctrl-D. {_READ_AGAIN}"
        case Code.KEY_REPLACED:
            return "put the old key back on the token, under its label and id, with the vendor's tool"
    return ""


def _for_vault(config: VaultConfig, code: Code) -> str:
    auth, certificate = config.auth, next(iter(config.client_pair.values()), None)
    match code:
        case Code.VAULT_SEALED:
            return f"run `vault operator unseal`. {_MORE_TIME}"
        case Code.UNREACHABLE:
            return f"bring Vault or the network back, until `vault status` works on this node. {_MORE_TIME}"
        case Code.CLIENT_CERTIFICATE_OUT_OF_DATE if certificate:
            return (
                f"renew it, and run `cp NEW_CERTIFICATE {quote(str(certificate))}`, "
                f"with its key if that is new too. {_READ_AGAIN}"
            )
        case Code.SERVER_CERTIFICATE_OUT_OF_DATE:
            return "renew the server's own certificate, or correct this node's clock"
        case Code.SERVER_CERTIFICATE_UNTRUSTED if config.ca_file:
            return f"run `cp VAULTS_CA {quote(str(config.ca_file))}`. {_READ_AGAIN}"
        case Code.RIGHT_MISSING:
            return (
                "run `vault policy write kmsplugin deploy/vault-policy.hcl`, with your mount and key in that file. "
                "If the policy was right, add this node to the role's token_bound_cidrs, or enable the token's entity"
            )
        case Code.RATE_LIMITED:
            return "raise or remove that quota in Vault; `vault list sys/quotas/rate-limit` names it"
        case Code.TOKEN_UNUSABLE if isinstance(auth, TokenAuth):
            command = "vault token create -orphan -policy=kmsplugin -field=token"
            return f"run `{command} > {quote(str(auth.token_file))}`. {_READ_AGAIN}"
    return _for_login(auth, code) if isinstance(auth, LoginAuth) else ""


def _for_login(auth: LoginAuth, code: Code) -> str:
    role = f"{quote(f'auth/{auth.mount}')}/role/ROLE"
    if code is Code.LOGIN_FORBIDDEN:
        return (
            "if `vault read sys/locked-users` lists it, run `vault write -f sys/locked-users/ACCESSOR/unlock/ALIAS` "
            "with what that shows. Otherwise check its token_bound_cidrs, its entity, "
            "and `mount` and `namespace` in `auth`"
        )
    if code is Code.LOGIN_NEEDS_MFA:
        return "exempt this login from MFA in Vault, since no person is there to answer"
    match auth:
        case AppRoleAuth() if fix := _for_approle(auth, role, code):
            return fix
        case JwtAuth() if code is Code.JWT_EXPIRED:
            return f"have its issuer write a new JWT to {auth.jwt_file}. {_READ_AGAIN}"
        case JwtAuth() if code is Code.LOGIN_REJECTED:
            return f"compare the JWT in {auth.jwt_file} with what `vault read {role}` shows, and correct either"
        case CertAuth() if code is Code.LOGIN_REJECTED:
            certs = quote(f"auth/{auth.mount}/certs/{auth.role or 'ROLE'}")
            return f"give {auth.cert_file} a certificate with the CA and names that `vault read {certs}` shows"
    if code is Code.LOGIN_REJECTED:
        return f"write a working credential to the file that `auth` names. {_READ_AGAIN}"
    return ""


def _for_approle(auth: AppRoleAuth, role: str, code: Code) -> str:
    if auth.secret_id_file is None:
        if code is Code.SECRET_ID_REQUIRED:
            return "this role needs a secret id, so set secret_id_file in `auth`"
        if code in (Code.LOGIN_REJECTED, Code.ADDRESS_NOT_ALLOWED, Code.SECRET_ID_UNUSABLE):
            return "correct role_id, or the role's secret_id_bound_cidrs, and restart the daemon"
        return ""
    file = quote(str(auth.secret_id_file))
    if code is Code.SECRET_ID_WRAPPED:
        return (
            f"run `id=$(VAULT_TOKEN=$(cat {file}) vault unwrap -field=secret_id) && echo $id > {file}`. "
            'Or have Vault Agent unwrap it and log in, and set method = "agent"'
        )
    if code is Code.ADDRESS_NOT_ALLOWED:
        command = f"vault write {role} secret_id_bound_cidrs=CIDRS && touch {file}"
        return f"run `{command}`, with this node's address among them"
    if code in _NEW_SECRET_ID:
        return f"run `vault write -f -field=secret_id {role}/secret-id > {file}`. {_READ_AGAIN}"
    return ""
