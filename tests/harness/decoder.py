"""A decoder written from docs/formats.md alone. It imports nothing of kmsplugin, so it keeps that page true."""

import base64
import hashlib
import hmac
import json
from urllib.parse import quote

from cryptography.hazmat.primitives import hashes, hpke, serialization
from cryptography.hazmat.primitives.asymmetric import padding
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand


def hkdf(secret, info):
    return HKDF(hashes.SHA256(), 32, None, info.encode()).derive(secret)


def fp(label, material):
    return hashlib.sha256(f"kmsplugin/v1/{label}/fingerprint\0".encode() + material).hexdigest()[:16]


def gcm(key):
    return lambda blob, aad: AESGCM(key).decrypt(blob[:12], blob[12:], aad)


# Each of these maps a KEK id to its unwrap function and its derived secret.


def local_keks(keyring):
    keks = {}
    for entry in json.loads(keyring)["keys"]:
        key, version = base64.b64decode(entry["key"]), entry["version"]
        kek_id = f"local:v{version}:{hkdf(key, f'kmsplugin/v1/local/fingerprint/{version}')[:8].hex()}"
        keks[kek_id] = gcm(hkdf(key, "kmsplugin/v1/local/wrap")), hkdf(key, "kmsplugin/v1/local/derive")
    return keks


def recovery_key_of(keyring):
    """The fingerprint of the recovery key that a v2 keyring carries."""
    file = json.loads(keyring)
    assert file["format"] == "kmsplugin-keyring-v2"
    kind, key, checksum = file["recovery_public_key"].split(":")
    assert kind == "x25519" and fp("recovery", bytes.fromhex(key))[:8] == checksum
    return checksum


def vault_keks(backup):
    keks, policy = {}, json.loads(base64.b64decode(backup))["policy"]
    for version, entry in policy["keys"].items():
        fingerprint = fp("vault", "\0".join([policy["name"], version, str(entry["creation_time"])]).encode())
        derived = hmac.digest(base64.b64decode(entry["hmac_key"]), b"kmsplugin/v1/vault/derive", "sha256")
        keks[f"vault:{policy['name']}:v{version}:{fingerprint}"] = gcm(base64.b64decode(entry["key"])), derived
    return keks


def pkcs11_keks(aes_key, aes_id, rsa_der):
    def ecb(blocks):
        return Cipher(algorithms.AES(aes_key), modes.ECB()).decryptor().update(blocks)

    def aes(blob, aad):
        assert blob[0] == 1
        return AESGCM(aes_key).decrypt(blob[2 : 2 + blob[1]], blob[2 + blob[1] :], aad)

    def oaep(blob, aad):
        digest = {2: hashes.SHA1(), 3: hashes.SHA256()}[blob[0]]
        opened = private.decrypt(blob[1:], padding.OAEP(padding.MGF1(digest), digest, None))
        assert opened[:32] == hashlib.sha256(aad).digest()
        return opened[32:]

    private, derived = serialization.load_der_private_key(rsa_der, None), ecb(b"kmsplugin/v1/dk1kmsplugin/v1/dk2")
    modulus = private.public_key().public_numbers().n.to_bytes(private.key_size // 8)
    return {
        f"pkcs11:kek:v1:{fp('pkcs11-ecb', ecb(b'kmsplugin/v1/fpr'))}": (aes, derived),
        f"pkcs11:kek:v1:{fp('pkcs11-id', aes_id)}": (aes, derived),
        f"pkcs11:{quote('rsa kek')}:v1:{fp('pkcs11-rsa', modulus)}": (oaep, None),
    }


def open_dek(keks, key_id, ciphertext):
    kek_id = key_id.partition("+")[0]
    unwrap, derived = keks[kek_id]
    context = f"kmsplugin/v1/dek\0{key_id}\0".encode()
    if ciphertext[:2] == b"\1\1":
        return unwrap(ciphertext[2:], context + ciphertext[:2])
    assert ciphertext[:2] == b"\1\2"
    end, label = 4 + int.from_bytes(ciphertext[2:4]), f"kmsplugin/v1/intermediate\0{kek_id}"
    intermediate = unwrap(ciphertext[4:end], label.encode())
    assert intermediate == hkdf(derived, label)
    return gcm(intermediate)(ciphertext[end:], context + ciphertext[:end])


def recover_dek(pem, key_id, ciphertext, annotations):
    private = serialization.load_pem_private_key(pem.encode(), None)
    assert key_id.endswith("+r" + fp("recovery", private.public_key().public_bytes_raw())[:8])
    value = annotations["recovery.kmsplugin.internal"]
    assert value[0] == 1
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    return suite.decrypt(value[1:], private, info=f"kmsplugin/v1/recovery\0{key_id}\0".encode() + ciphertext)


def recover_dek_post_quantum(pem, key_id, ciphertext, annotations):
    body = base64.b64decode("".join(pem.splitlines()[1:-1]))
    seeds = hashlib.shake_256(body[:32]).digest(96)
    halves = MLKEM768PrivateKey.from_seed_bytes(seeds[:64]), X25519PrivateKey.from_private_bytes(seeds[64:])
    fingerprint = fp("recovery", b"".join(half.public_key().public_bytes_raw() for half in halves))[:8]
    assert body[32:].hex() == fingerprint and key_id.endswith(f"+r{fingerprint}")
    value = annotations["recovery.kmsplugin.internal"]
    assert value[0] == 2 and len(value) == 1 + 1120 + 32 + 16
    suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    info = f"kmsplugin/v2/recovery\0{key_id}\0".encode() + ciphertext
    return suite.decrypt(value[1:], hpke.MLKEM768X25519PrivateKey(*halves), info=info)


def open_sealed_keyring(text, file_key):
    file = json.loads(text)
    assert file["format"] == "kmsplugin-keyring-sealed-v1"
    content = gcm(file_key)(base64.b64decode(file["keyring"]), b"kmsplugin/v1/keyring")
    copy = "{public_key}\0{file_key}".format(**file["recovery"])
    assert content[:32] == hashlib.sha256(copy.encode()).digest()
    return content[32:].decode()


def recover_file_key(text, pem):
    value = base64.b64decode(json.loads(text)["recovery"]["file_key"])
    assert value[0] == 1
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    return suite.decrypt(value[1:], serialization.load_pem_private_key(pem.encode(), None), b"kmsplugin/v1/keyring")


def open_object(dek, data, etcd_key):
    return gcm(HKDFExpand(hashes.SHA256(), 32, data[:32]).derive(dek))(data[32:], etcd_key)


def read_rotation_record(annotation, keyring):
    signed = json.loads(annotation)
    (key,) = [base64.b64decode(each["key"]) for each in json.loads(keyring)["keys"] if each["id"] == signed["old"]]
    mac = hmac.digest(hkdf(key, "kmsplugin/v1/local/rotation"), signed["record"].encode(), "sha256")
    assert mac == base64.b64decode(signed["mac"])
    return json.loads(signed["record"])


def open_rotation_copy(holder, offer, seed):
    """`holder` and `offer` are records, and `seed` is the one-time private key. Returns a keyring's text."""
    copy = base64.b64decode(holder["copies"]["sha256:" + hashlib.sha256(offer["public_key"].encode()).hexdigest()])
    seeds = hashlib.shake_256(seed).digest(96)
    halves = MLKEM768PrivateKey.from_seed_bytes(seeds[:64]), X25519PrivateKey.from_private_bytes(seeds[64:])
    info = "kmsplugin/v1/rotation\0{cluster}\0{old}\0{begun}\0{host}\0".format(**offer) + holder["new"]
    assert copy[0] == 2
    suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    return suite.decrypt(copy[1:], hpke.MLKEM768X25519PrivateKey(*halves), info=info.encode()).decode()
