"""The files that hold a recovery private key, whole or in shares. None is ever written over."""

import base64
import contextlib
import os
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from kmsplugin.daemon import atomic
from kmsplugin.daemon.backends.recovery import POST_QUANTUM_LABEL, decode_key, read_key, read_key_text
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys import shares


def write_key(path: Path, key: PrivateKey) -> None:
    _create({path: _encode(key)})


def read_or_create_key(path: Path) -> PrivateKey:
    """A key that is there already was made by a command that was interrupted, or that ran at the same time."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic.locked_folder(path.parent):
        if not os.path.lexists(path):
            atomic.create_file(path, _encode(PrivateKey.generate(post_quantum=False)))
    return read_key(path)


def private_key_beside(keyring: Path, fingerprint: str | None) -> Path | None:
    """A file in the keyring's folder that holds this recovery key's private half, under whatever name."""
    folders = dict.fromkeys([keyring.parent, keyring.resolve().parent]) if fingerprint else ()
    for path in (path for folder in folders for path in sorted(folder.glob("*")) if path.is_file()):
        if path == private_key_file(keyring) and not os.access(path, os.R_OK):
            return path
        with contextlib.suppress(KmsError):
            if read_key(path).public.fingerprint == fingerprint:
                return path
    return None


def private_key_file(keyring: Path) -> Path:
    """Where `key init` puts the private half of a new keyring's recovery key."""
    return keyring.with_name(f"{keyring.stem}.recovery.pem")


def still_on_node(path: Path) -> Finding:
    return Finding(
        "warning",
        "recovery key",
        f"the recovery private key is still on this node, as {path}, so it would be lost or stolen along with the node",
        "copy that file to a safe place apart from your etcd backups, "
        f"and then run `{shlex.join(['shred', '--remove', str(path)])}`",
    )


def write_shares(path: Path, key: PrivateKey, needed: int, count: int) -> list[Path]:
    texts = shares.split(key, needed, count)
    made = {path.with_name(f"{path.name}.{number}"): text.encode() for number, text in enumerate(texts, 1)}
    _create(made)
    return list(made)


def read_keys(paths: Sequence[Path]) -> list[PrivateKey]:
    """Each file is a whole key or a share. All the shares must be of one key."""
    texts = [(path, read_key_text(path)) for path in paths]
    parts = [(path, text) for path, text in texts if shares.looks_like_share(text)]
    whole = [decode_key(text, path) for path, text in texts if (path, text) not in parts]
    return whole + ([shares.join(parts)] if parts else [])


def join_shares(paths: Sequence[Path]) -> PrivateKey:
    return shares.join([(path, read_key_text(path)) for path in paths])


def _encode(key: PrivateKey) -> bytes:
    if not key.post_quantum:
        return X25519PrivateKey.from_private_bytes(key.secret).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    # Any 32 bytes are a seed, so the fingerprint goes with it, and a typo shows.
    body = base64.b64encode(key.secret + bytes.fromhex(key.public.fingerprint)).decode()
    return (
        f"-----BEGIN {POST_QUANTUM_LABEL}-----\n{textwrap.fill(body, 64)}\n-----END {POST_QUANTUM_LABEL}-----\n"
    ).encode()


def _create(contents: Mapping[Path, bytes]) -> None:
    """Makes all of the files, which share a folder, or none."""
    path, made = next(iter(contents)), list[Path]()
    try:
        with atomic.locked_folder(path.parent):
            if existing := list(filter(os.path.lexists, contents)):
                path = existing[0]
                raise FileExistsError
            for path, data in contents.items():
                atomic.create_file(path, data)
                made.append(path)
    except OSError as error:
        for each in made:
            each.unlink(missing_ok=True)
        if isinstance(error, FileExistsError):
            raise KmsError(f"{path} exists, and is never overwritten; name a new file") from None
        raise KmsError(f"cannot write {path}: {error.strerror}") from None
