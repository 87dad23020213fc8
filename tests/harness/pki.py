"""A throwaway certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


class Authority:
    def __init__(self, folder, name="ca", parent=None):
        """With a `parent`, it is an intermediate CA, and its file holds it alone."""
        self.folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(name)
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.file, _ = (parent or self)._write(
            name, self._key, [(x509.BasicConstraints(True, None), True), (usage, True)]
        )

    def issue(self, name, host=None, expired=False):
        """The paths of a certificate and its key, for a client, or for a server on loopback or named `host`."""
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        hosts = [x509.DNSName(host)] if host else hosts
        uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        extensions = [(x509.SubjectAlternativeName(hosts), False), (uses, False), (issuer, False)]
        return self._write(name, ec.generate_private_key(ec.SECP256R1()), extensions, expired)

    def _write(self, name, key, extensions, expired=False):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            _name(name),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now - timedelta(minutes=1) if expired else now + timedelta(days=1),
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        for extension, critical in extensions:
            builder = builder.add_extension(extension, critical)
        cert, private = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        cert.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        private.write_bytes(private_pem(key))
        private.chmod(0o600)
        return cert, private


def private_pem(key):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _name(text):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
