"""The command that fixes each known failure of a backend. A word in capitals is for the operator to fill in."""

import re
from collections.abc import Iterator
from shlex import quote

from kmsplugin.daemon.config.schema import (
    AppRoleAuth,
    BackendConfig,
    LocalConfig,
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
    if config.ca_file:
        yield "check ca_file", f"run `cp VAULTS_CA {quote(str(config.ca_file))}`. {_READ_AGAIN}"
    yield "may not ", "run `vault policy write kmsplugin deploy/vault-policy.hcl`, with your mount and key in that file"
    if isinstance(auth := config.auth, AppRoleAuth):
        command = f"vault write -f -field=secret_id {quote(f'auth/{auth.mount}')}/role/ROLE/secret-id"
        yield (
            "rejected the login",
            f"run `{command} > {quote(str(auth.secret_id_file))}`. If the role is locked, unlock it in Vault",
        )
    elif isinstance(auth, TokenAuth):
        command = "vault token create -orphan -policy=kmsplugin -field=token"
        yield "token is expired|token file", f"run `{command} > {quote(str(auth.token_file))}`. {_READ_AGAIN}"
    yield "rejected the login", f"write a working credential to the file that `auth` names. {_READ_AGAIN}"
