"""One logged-in session with a token. It runs in the worker, one call at a time."""

import contextlib
import os
import secrets
import time
from dataclasses import dataclass
from typing import Any

import pkcs11
from cryptography.hazmat.primitives.asymmetric import rsa
from pkcs11 import exceptions
from pkcs11.constants import DEFAULT, Attribute, MechanismFlag, ObjectClass, TokenFlag
from pkcs11.mechanisms import KeyType, Mechanism

from kmsplugin.daemon.backends.pkcs11 import direct, mechanisms
from kmsplugin.daemon.backends.pkcs11.search import KeyFinder, attribute_of, find_token
from kmsplugin.daemon.backends.pkcs11.wire import DeviceFault, TokenKey, TokenSettings, label_of
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import BadCiphertext, Denied, LoginRejected, Unavailable, UnknownKey, printable
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.aead import NOT_AUTHENTIC

# A key has no creation time that every token keeps, so keys made here carry one in CKA_ID.
_ID_MARK = b"kms1"
_PROBE = b"kmsplugin/v1/pkcs11/probe"
_WRONG_PIN = (exceptions.PinIncorrect, exceptions.PinInvalid, exceptions.PinLenRange)
_FORBIDDEN = (exceptions.MechanismInvalid, exceptions.MechanismParamInvalid, exceptions.FunctionNotSupported)
_GUARDED = {Attribute.PRIVATE: True, Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False}


@dataclass(frozen=True)
class _Key:
    handle: Any
    public: rsa.RSAPublicKey | None


class Token:
    """Its public methods are the calls that the daemon can make of the worker."""

    def __init__(self, settings: TokenSettings) -> None:
        self._settings = settings
        self._keys: dict[tuple[int, str], _Key] = {}
        self._schemes: dict[str, int] = {}
        try:
            if settings.init_args is None:
                self._module, self._gcm_encrypt = pkcs11.lib(settings.module), mechanisms.gcm_encrypt
            else:
                module = direct.ModuleWithArguments(settings.module, settings.init_args)
                self._module, self._gcm_encrypt = module, module.gcm_encrypt
            self._token = find_token(self._module, settings)
        except (exceptions.PKCS11Error, RuntimeError, OSError) as error:
            raise Unavailable(f"cannot load {settings.module}: {cause_of(error)}{_likely_cause(error)}") from None
        self._finder = KeyFinder(settings)

    def log_in(self, pin: str) -> None:
        if self._token.flags & TokenFlag.USER_PIN_LOCKED:
            raise Denied("the token's PIN is locked; its security officer must unlock it")
        if self._token.flags & TokenFlag.USER_PIN_FINAL_TRY:
            raise Denied("one more wrong PIN would lock the token; log in once with the vendor's tool")
        try:
            # This session only holds the login, so that the working one can be replaced without the PIN.
            # Some HSMs offer only read-write sessions.
            self._writable = not self._token.flags & TokenFlag.WRITE_PROTECTED
            self._anchor = self._token.open(rw=self._writable, user_pin=pin)
        except _WRONG_PIN:
            raise LoginRejected("wrong PIN", code=Code.WRONG_PIN) from None
        except (exceptions.PinLocked, exceptions.PinExpired) as error:
            raise LoginRejected(f"the token refused the PIN ({type(error).__name__})") from None
        self._session = self._token.open(rw=self._writable)

    def list_keys(self) -> list[TokenKey]:
        self._keys = {}
        return [self._describe(handle, label, version) for handle, label, version in self._finder.every(self._session)]

    def wrap(self, version: int, fingerprint: str, plaintext: bytes, aad: bytes) -> bytes:
        self._keys = {}  # A handle may outlive its key, or come to mean another one.
        return self._wrap(version, fingerprint, plaintext, aad)

    def unwrap(self, version: int, fingerprint: str, wrapped: bytes, aad: bytes) -> bytes:
        try:
            return self._unwrap(version, fingerprint, wrapped, aad)
        except exceptions.PKCS11Error:
            self._reopen()
        # A bad tag looks like a device fault. It is the ciphertext's fault only if the key passes a check
        # and the ciphertext still fails.
        self._check(version, fingerprint)
        try:
            return self._unwrap(version, fingerprint, wrapped, aad)
        except (exceptions.DeviceError, exceptions.DeviceRemoved, exceptions.SessionHandleInvalid):
            raise
        except exceptions.PKCS11Error:
            self._reopen()
            raise BadCiphertext(NOT_AUTHENTIC) from None

    def derive(self, version: int, fingerprint: str) -> bytes:
        self._keys = {}
        try:
            return mechanisms.aes_derive(self._key(version, fingerprint).handle)
        except _FORBIDDEN:
            raise Unavailable("the token forbids AES-ECB, which key_hierarchy needs") from None

    def generate(self, version: int, key_type: str) -> None:
        common = {
            "label": label_of(self._settings.key, version),
            "id": _ID_MARK + int(time.time()).to_bytes(8) + secrets.token_bytes(8),
            "store": True,
            "capabilities": MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
        }
        try:
            if key_type == "aes":
                self._session.generate_key(KeyType.AES, 256, template=_GUARDED, **common)
            else:
                bits = int(key_type.removeprefix("rsa-"))
                # Signing is left to the token's default: a TPM refuses a pair that encrypts and may not sign.
                public, private = {Attribute.VERIFY: DEFAULT}, {**_GUARDED, Attribute.SIGN: DEFAULT}
                self._session.generate_keypair(
                    KeyType.RSA, bits, public_template=public, private_template=private, **common
                )
        except _FORBIDDEN as error:
            raise Unavailable(
                f"the token cannot make a key of type {key_type} ({cause_of(error)}); set key_type"
            ) from None

    def prove_generation(self, key_type: str) -> None:
        """Goes by what the token says. A key made as a trial could stay on it, or take minutes."""
        mechanism = Mechanism.AES_KEY_GEN if key_type == "aes" else Mechanism.RSA_PKCS_KEY_PAIR_GEN
        if not self._writable:
            raise Unavailable("the token is write-protected, so it cannot make a key")
        if mechanism not in self._token.slot.get_mechanisms():
            raise Unavailable(f"the token cannot make a key of type {key_type}; set key_type")

    def risks(self) -> list[tuple[str, str]]:
        """Each label with each of its attributes that is set the unsafe way."""
        return [
            (label, attribute.name)
            for handle, label, _ in self._finder.every(self._session)
            for attribute, safe in _GUARDED.items()
            if attribute_of(handle, attribute, safe) != safe
        ]

    def close(self) -> None:
        """Gives back the sessions and loaded keys, of which a device has only a few."""
        with contextlib.suppress(exceptions.PKCS11Error, AttributeError):
            self._session.close()
            self._anchor.close()
        self._module.finalize()

    def _describe(self, handle: Any, label: str, version: int) -> TokenKey:
        if handle.key_type not in (KeyType.AES, KeyType.RSA):
            return TokenKey(label, version, unusable="is neither an AES nor an RSA key")
        if not hasattr(handle, "decrypt"):
            return TokenKey(label, version, unusable="may not decrypt (CKA_DECRYPT)")
        object_id, public = attribute_of(handle, Attribute.ID, b""), None
        if handle.key_type == KeyType.RSA:
            public = self._public_half(handle, label)
            key_type, material = (
                f"rsa-{public.key_size}",
                public.public_numbers().n.to_bytes((public.key_size + 7) // 8),
            )
            fingerprint = keyid.fingerprint("pkcs11-rsa", material)
        elif self._settings.fingerprint == "id":
            if not object_id:
                return TokenKey(label, version, unusable='has no CKA_ID, which fingerprint = "id" needs')
            key_type, fingerprint = "aes", keyid.fingerprint("pkcs11-id", object_id)
        else:
            try:
                material = mechanisms.aes_fingerprint_material(handle)
            except _FORBIDDEN:
                raise Unavailable(f'the token forbids AES-ECB with {label}; set fingerprint = "id"') from None
            key_type, fingerprint = "aes", keyid.fingerprint("pkcs11-ecb", material)
        self._keys[version, fingerprint] = _Key(handle, public)
        seconds = int.from_bytes(object_id[4:12]) if object_id.startswith(_ID_MARK) else 0
        return TokenKey(label, version, fingerprint, key_type, seconds if 0 < seconds < 2**36 else None)

    def _public_half(self, handle: Any, label: str) -> rsa.RSAPublicKey:
        # The private object is asked first: a public one can be replaced without the PIN.
        modulus, exponent = (attribute_of(handle, a, b"") for a in (Attribute.MODULUS, Attribute.PUBLIC_EXPONENT))
        if not (modulus and exponent):
            query = {Attribute.CLASS: ObjectClass.PUBLIC_KEY, Attribute.LABEL: label}
            for public in list(self._session.get_objects(query)):
                if modulus in (b"", public[Attribute.MODULUS]):
                    modulus, exponent = public[Attribute.MODULUS], public[Attribute.PUBLIC_EXPONENT]
        if not (modulus and exponent):
            raise Unavailable(f"the token does not show the public half of {label}")
        return rsa.RSAPublicNumbers(int.from_bytes(exponent), int.from_bytes(modulus)).public_key()

    def _key(self, version: int, fingerprint: str) -> _Key:
        if (version, fingerprint) not in self._keys:
            for found in self._finder.of_version(self._session, version):
                self._describe(*found)
        if (version, fingerprint) not in self._keys:
            raise UnknownKey(f"the token no longer has this {label_of(self._settings.key, version)}")
        return self._keys[version, fingerprint]

    def _wrap(self, version: int, fingerprint: str, plaintext: bytes, aad: bytes) -> bytes:
        key = self._key(version, fingerprint)
        if key.public is not None:
            scheme = self._schemes.get(fingerprint) or self._find_scheme(version, fingerprint, key.public)
            return mechanisms.oaep_wrap(key.public, plaintext, aad, scheme)
        if not hasattr(key.handle, "encrypt"):
            raise Unavailable(f"{label_of(self._settings.key, version)} may not encrypt (CKA_ENCRYPT)")
        try:
            return mechanisms.gcm_wrap(key.handle, plaintext, aad, self._settings.gcm_iv, self._gcm_encrypt)
        except (*_FORBIDDEN, exceptions.ArgumentsBad) as error:
            raise Unavailable(f"the token refuses AES-GCM ({cause_of(error)}); set gcm_iv, or use an RSA key") from None

    def _unwrap(self, version: int, fingerprint: str, wrapped: bytes, aad: bytes) -> bytes:
        key = self._key(version, fingerprint)
        if key.public is not None:
            return mechanisms.oaep_unwrap(key.handle, key.public, wrapped, aad)
        return mechanisms.gcm_unwrap(key.handle, wrapped, aad)

    def _find_scheme(self, version: int, fingerprint: str, public: rsa.RSAPublicKey) -> int:
        """Nodes need not agree on the OAEP hash, since each ciphertext names its own."""
        causes = []
        for scheme in (mechanisms.OAEP_SHA256, mechanisms.OAEP_SHA1):
            try:
                self._unwrap(version, fingerprint, mechanisms.oaep_wrap(public, _PROBE, _PROBE, scheme), _PROBE)
            except (exceptions.PKCS11Error, BadCiphertext) as error:
                causes.append(cause_of(error))
                self._reopen()
            else:
                self._schemes[fingerprint] = scheme
                return scheme
        raise DeviceFault(f"the token decrypts RSA-OAEP with neither SHA-256 ({causes[0]}) nor SHA-1 ({causes[1]})")

    def _check(self, version: int, fingerprint: str) -> None:
        key = self._key(version, fingerprint)
        if key.public is not None or hasattr(key.handle, "encrypt"):
            self._unwrap(version, fingerprint, self._wrap(version, fingerprint, _PROBE, _PROBE), _PROBE)

    def _reopen(self) -> None:
        """On a TPM, a failed decrypt leaves the session busy for good."""
        self._keys = {}
        self._session.close()
        self._session = self._token.open(rw=self._writable)


def cause_of(error: Exception) -> str:
    """The binding gives most of a module's codes a class with no text, and the rest a text with no class."""
    kind = "" if type(error) in (exceptions.PKCS11Error, OSError) else type(error).__name__
    return printable(": ".join(filter(None, (kind, str(error)[:300]))))


def _likely_cause(error: Exception) -> str:
    """A module that will not start seldom says why."""
    if isinstance(error, exceptions.ArgumentsBad):
        return "; does it need init_args?"
    if not isinstance(error, exceptions.GeneralError | exceptions.FunctionFailed | exceptions.DeviceError):
        return ""
    return (
        f"; the module's own config file may be missing, or user {os.geteuid()} may not read it or the token's folder. "
        "A variable that names that file, such as SOFTHSM2_CONF, belongs in the backend's `environment`"
    )
