"""What the daemon and its worker say to each other. It is data only, so a bad module cannot run code here."""

from typing import Any

import msgspec

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import (
    BadCiphertext,
    BadPlaintext,
    Denied,
    KmsError,
    LoginRejected,
    Unavailable,
    UnknownKey,
)


class DeviceFault(Unavailable):
    """The module failed in a way that a new worker may fix."""


ERRORS: dict[str, type[KmsError]] = {
    kind.__name__: kind
    for kind in (KmsError, Unavailable, Denied, LoginRejected, UnknownKey, BadCiphertext, BadPlaintext, DeviceFault)
}


class Call(msgspec.Struct):
    method: str
    arguments: list[Any]


class Answer(msgspec.Struct):
    result: Any = None
    error: str | None = None
    message: str = ""
    code: Code = Code.NONE


class TokenSettings(msgspec.Struct):
    module: str
    init_args: str | None
    token: dict[str, str]  # The attributes of a PKCS#11 URI that pick the token.
    key: str
    first_id: bytes | None  # The CKA_ID that version 1 must have.
    gcm_iv: str
    fingerprint: str

    @property
    def token_name(self) -> str:
        return self.token["token"] if list(self.token) == ["token"] else ";".join(map("=".join, self.token.items()))


class TokenKey(msgspec.Struct):
    label: str
    version: int
    fingerprint: str = ""
    key_type: str = ""
    created: int | None = None
    unusable: str = ""  # Why, if it is.


def label_of(key: str, version: int) -> str:
    return key if version == 1 else f"{key}-v{version}"
