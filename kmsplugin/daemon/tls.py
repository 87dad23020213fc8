"""TLS settings that take the same files as Go's clients do, and that name the file when they do not."""

import os
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.files import read_text
from kmsplugin.daemon.linux import memory_file

# Where the distributions keep their CAs. OpenSSL's own idea of that is wrong in a Python that was built elsewhere.
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


@dataclass(frozen=True)
class Pem:
    """Certificates or a key, and what to call them in an error."""

    name: str
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path, what: str, error: type[KmsError]) -> "Pem":
        return cls(f"{what} {path}", read_text(path, what, error).encode())


def system_authorities() -> Pem | None:
    bundle = next(filter(os.path.isfile, (os.environ.get("SSL_CERT_FILE", ""), *_SYSTEM_BUNDLES)), None)
    return Pem.read(Path(bundle), "the system's CA file", KmsError) if bundle else None


def out_of_date(pem: Pem) -> str:
    """Says so if the certificate has expired, or is not valid yet. Ask only once a server has refused it."""
    from cryptography import x509  # It is slow to import, and a daemon that works never needs it.

    try:
        certificate = x509.load_pem_x509_certificate(pem.data)
    except ValueError:
        return ""
    start, end, now = certificate.not_valid_before_utc, certificate.not_valid_after_utc, datetime.now(UTC)
    if start <= now <= end:
        return ""
    when = f"has expired, at {end:%Y-%m-%d %H:%M}Z" if now > end else f"is not valid until {start:%Y-%m-%d %H:%M}Z"
    return f"the client certificate in {pem.name} {when}"


def client_context(
    ca: Pem | None, pair: tuple[Pem, Pem] | None, error: type[KmsError], protocol: str = "http/1.1"
) -> ssl.SSLContext:
    """Without `ca`, the system's CAs count. `pair` is a client certificate and its key. `protocol` is for ALPN."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # A file with only the issuing CA is enough for Go. OpenSSL would go on to look for a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols([protocol])
    # urllib3 would set that again for each connection, which frees memory that another handshake may be reading.
    context.set_alpn_protocols = lambda alpn_protocols: None  # type: ignore[method-assign]
    if ca := ca or system_authorities():
        try:
            context.load_verify_locations(cadata=ca.data.decode("ascii", "ignore") or "-")
        except ssl.SSLError:
            raise error(f"{ca.name} holds no certificate in PEM form") from None
    else:
        context.load_default_certs()
    if pair is not None:
        _load_pair(context, *pair, error)
    return context


def _load_pair(context: ssl.SSLContext, cert: Pem, key: Pem, error: type[KmsError]) -> None:
    def refuse_passphrase() -> bytes:
        raise error(f"{key.name} has a passphrase; remove it with `openssl pkey`")

    for pem, mark, what in (
        (cert, b"-----BEGIN CERTIFICATE", "certificate"),
        (key, b"PRIVATE KEY-----", "private key"),
    ):
        if mark not in pem.data:
            raise error(f"{pem.name} holds no {what} in PEM form")
    # OpenSSL loads these only from a path, and a key must not be put on a disk.
    with os.fdopen(memory_file(), "wb", 0) as one, os.fdopen(memory_file(), "wb", 0) as two:
        one.write(cert.data)
        two.write(key.data)
        try:
            context.load_cert_chain(f"/proc/self/fd/{one.fileno()}", f"/proc/self/fd/{two.fileno()}", refuse_passphrase)
        except ssl.SSLError as cause:
            if cause.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise error(f"{key.name} is not the key of {cert.name}") from None
            raise error(f"{cert.name} or {key.name} is damaged ({cause.reason or 'not PEM'})") from None
