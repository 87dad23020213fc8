"""The files that hold a recovery private key, whole or in shares. None is ever written over."""

import base64
import contextlib
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from kmsplugin import files
from kmsplugin.backends.recovery import shares
from kmsplugin.core.errors import KmsError, Unavailable
from kmsplugin.core.formats.recovery import SECRET_SIZE, PrivateKey

_LABEL = "KMSPLUGIN MLKEM768-X25519 PRIVATE KEY"
_MAX_BYTES = 64 << 10


def write_key(path: Path, key: PrivateKey) -> None:
    _create({path: _encode(key)})


def write_shares(path: Path, key: PrivateKey, needed: int, count: int) -> list[Path]:
    texts = shares.split(key, needed, count)
    made = {path.with_name(f"{path.name}.{number}"): text.encode() for number, text in enumerate(texts, 1)}
    _create(made)
    return list(made)


def read_key(path: Path) -> PrivateKey:
    text = _read(path)
    if shares.looks_like_share(text):
        raise Unavailable(
            f"{path} is one share; `kmsplugin recovery-key FILE --join` makes the key from enough of them"
        )
    return _decode(text, path)


def read_keys(paths: Sequence[Path]) -> list[PrivateKey]:
    """Each file is a whole key or a share. All the shares must be of one key."""
    texts = [(path, _read(path)) for path in paths]
    parts = [(path, text) for path, text in texts if shares.looks_like_share(text)]
    whole = [_decode(text, path) for path, text in texts if (path, text) not in parts]
    return whole + ([shares.join(parts)] if parts else [])


def join_shares(paths: Sequence[Path]) -> PrivateKey:
    return shares.join([(path, _read(path)) for path in paths])


def _read(path: Path) -> str:
    return files.read_text(path, "recovery key", limit=_MAX_BYTES)


def _encode(key: PrivateKey) -> bytes:
    if not key.post_quantum:
        return X25519PrivateKey.from_private_bytes(key.secret).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    # Any 32 bytes are a seed, so the fingerprint goes with it, and a typo shows.
    body = base64.b64encode(key.secret + bytes.fromhex(key.public.fingerprint)).decode()
    return f"-----BEGIN {_LABEL}-----\n{textwrap.fill(body, 64)}\n-----END {_LABEL}-----\n".encode()


def _decode(text: str, path: Path) -> PrivateKey:
    # A key that was kept in a password manager or typed from paper comes back with stray blanks.
    text = "\n".join(filter(None, map(str.strip, text.splitlines())))
    if found := re.search(f"-----BEGIN {_LABEL}-----(.*)-----END {_LABEL}-----", text, re.DOTALL):
        with contextlib.suppress(ValueError):
            body = base64.b64decode("".join(found[1].split()), validate=True)
            key = PrivateKey(body[:SECRET_SIZE], post_quantum=True)
            if body[SECRET_SIZE:].hex() == key.public.fingerprint:
                return key
        raise Unavailable(f"recovery key {path} is damaged: its checksum is wrong")
    try:
        loaded = serialization.load_pem_private_key(text.encode(), password=None)
    except TypeError:
        raise Unavailable(f"recovery key {path} has a passphrase; remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        loaded = None
    if not isinstance(loaded, X25519PrivateKey):
        raise Unavailable(f"{path} is not the private key file that `kmsplugin recovery-key` wrote")
    return PrivateKey(loaded.private_bytes_raw())


def _create(contents: Mapping[Path, bytes]) -> None:
    """Makes all of the files, which share a folder, or none."""
    path, made = next(iter(contents)), list[Path]()
    try:
        with files.locked_folder(path.parent):
            for path in filter(os.path.lexists, contents):
                raise FileExistsError(path)
            for path, data in contents.items():
                files.create_file(path, data)
                made.append(path)
    except OSError as error:
        for each in made:
            each.unlink(missing_ok=True)
        if isinstance(error, FileExistsError):
            raise KmsError(f"{path} exists, and is never overwritten; name a new file") from None
        raise KmsError(f"cannot write {path}: {error.strerror}") from None
