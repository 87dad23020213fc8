"""What a failure is, apart from the words that describe it.

A code travels with an error, through the admin RPC and into a finding, where it chooses the fix. `--json` shows the
codes and docs/commands.md lists them, so a value never changes.
"""

from enum import StrEnum, auto


class Code(StrEnum):
    NONE = ""  # There is no failure, or none that has a fix of its own.

    # Keys.
    KEYRING_MISSING = auto()
    KEYRING_FORBIDDEN = auto()
    KEYRING_DAMAGED = auto()
    NO_SUCH_KEY = auto()
    KEY_UNKNOWN = auto()
    KEY_RETIRED = auto()
    KEY_LOST = auto()
    KEY_REPLACED = auto()
    WRONG_PIN = auto()

    # Reaching Vault.
    UNREACHABLE = auto()
    VAULT_SEALED = auto()
    RATE_LIMITED = auto()
    SERVER_CERTIFICATE_UNTRUSTED = auto()
    SERVER_CERTIFICATE_OUT_OF_DATE = auto()
    CLIENT_CERTIFICATE_OUT_OF_DATE = auto()

    # Vault's logins and tokens.
    RIGHT_MISSING = auto()
    TOKEN_UNUSABLE = auto()
    LOGIN_REJECTED = auto()
    LOGIN_FORBIDDEN = auto()
    LOGIN_NEEDS_MFA = auto()
    ADDRESS_NOT_ALLOWED = auto()
    JWT_EXPIRED = auto()
    SECRET_ID_REQUIRED = auto()
    SECRET_ID_UNUSABLE = auto()
    SECRET_ID_WRAPPED = auto()
    SECRET_ID_RUNNING_OUT = auto()

    # The daemon.
    NO_DAEMON = auto()
    SOCKET_FORBIDDEN = auto()
    DAEMON_TOO_OLD = auto()
    RELOAD_REFUSED = auto()
    RESTART_WOULD_FAIL = auto()
    LOG_LINES_DROPPED = auto()

    # The cluster.
    NOT_MOUNTED = auto()
    FILE_NOT_IN_USE = auto()
    APISERVERS_UNSEEN = auto()
    PLAINTEXT = auto()
    OBJECT_ALTERED = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        """A newer daemon may send a code that this command does not know."""
        return cls.NONE
