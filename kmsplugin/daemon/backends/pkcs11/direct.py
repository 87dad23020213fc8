"""A module that takes a string at its start, as NSS does. python-pkcs11 cannot pass one, so this calls it directly.

Only such a module comes here: others may hand out a new function table for each caller, as p11-kit's do.
"""

import ctypes
from ctypes import POINTER, Structure, byref, c_char_p, c_ulong, c_void_p, sizeof
from typing import Any, Self

from pkcs11 import exceptions
from pkcs11._pkcs11 import lib
from pkcs11.mechanisms import Mechanism

from kmsplugin.daemon.formats.aead import TAG_SIZE

_PLACES = {"C_Initialize": 0, "C_Finalize": 1, "C_EncryptInit": 29, "C_Encrypt": 30}
_ERRORS = {
    0x05: exceptions.GeneralError,
    0x06: exceptions.FunctionFailed,
    0x07: exceptions.ArgumentsBad,
    0x30: exceptions.DeviceError,
    0x32: exceptions.DeviceRemoved,
    0x54: exceptions.FunctionNotSupported,
    0x70: exceptions.MechanismInvalid,
    0x71: exceptions.MechanismParamInvalid,
    0xB3: exceptions.SessionHandleInvalid,
    0xE0: exceptions.TokenNotPresent,
}
_OS_LOCKING_OK = 2
_ROOM_FOR_TAG_AND_IV = 64


class _Table(Structure):
    _fields_ = (("version", ctypes.c_ubyte * 2), ("functions", c_void_p * 31))


class _InitArguments(Structure):
    _fields_ = (("mutex_calls", c_void_p * 4), ("flags", c_ulong), ("reserved", c_char_p), ("more", c_void_p))


class _Mechanism(Structure):
    _fields_ = (("type", c_ulong), ("value", c_void_p), ("length", c_ulong))


class _GcmParameters(Structure):
    _fields_ = (
        *(("iv", c_void_p), ("iv_length", c_ulong), ("iv_bits", c_ulong)),
        *(("aad", c_char_p), ("aad_length", c_ulong), ("tag_bits", c_ulong)),
    )


class ModuleWithArguments(lib):
    """A loaded module. The binding calls `initialize` while it is being made."""

    def __new__(cls, path: str, init_args: str) -> Self:
        return super().__new__(cls, path)  # type: ignore[call-arg]

    def __init__(self, path: str, init_args: str) -> None:
        self._init_args = init_args
        self._table = POINTER(_Table)()
        ctypes.CDLL(path).C_GetFunctionList(byref(self._table))
        super().__init__(path)

    def initialize(self) -> None:
        arguments = _InitArguments(flags=_OS_LOCKING_OK, reserved=self._init_args.encode())
        self._call("C_Initialize", byref(arguments))

    def finalize(self) -> None:
        self._call("C_Finalize", None)

    def gcm_encrypt(self, key: Any, iv: bytes, plaintext: bytes, aad: bytes) -> tuple[bytes, bytes]:
        """As `mechanisms.gcm_encrypt`, but without asking for the output's size, which NSS gives too small."""
        iv_buffer = ctypes.create_string_buffer(iv)
        parameters = _GcmParameters(ctypes.addressof(iv_buffer), len(iv), 8 * len(iv), aad, len(aad), 8 * TAG_SIZE)
        mechanism = _Mechanism(Mechanism.AES_GCM, ctypes.addressof(parameters), sizeof(parameters))
        session, output = (
            c_ulong(key.session.handle),
            ctypes.create_string_buffer(len(plaintext) + _ROOM_FOR_TAG_AND_IV),
        )
        length = c_ulong(len(output))
        self._call("C_EncryptInit", session, byref(mechanism), c_ulong(key.handle))
        self._call("C_Encrypt", session, plaintext, c_ulong(len(plaintext)), output, byref(length))
        return output.raw[: length.value], iv_buffer.raw[: len(iv)]

    def _call(self, name: str, *arguments: object) -> None:
        code = ctypes.CFUNCTYPE(c_ulong)(self._table.contents.functions[_PLACES[name]])(*arguments)
        if code:
            raise _ERRORS.get(code, exceptions.PKCS11Error)(f"{name} gave 0x{code:x}")
