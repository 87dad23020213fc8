"""The config file and the credential files, as people really save and mistype them."""

import contextlib
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmsplugin.daemon.config import load, schema
from kmsplugin.daemon.config.load import ConfigSource, parse
from kmsplugin.daemon.config.pkcs11uri import Pkcs11Uri
from kmsplugin.daemon.errors import ConfigError, Unavailable
from kmsplugin.daemon.files import read_secret
from tests.harness.processes import ROOT
from tests.unit.test_properties import edits

VAULT = '[[backend]]\ntype = "vault"\nkey = "k"\nauth = { method = "token", token_file = "token" }\n'
HSM = '[[backend]]\ntype = "pkcs11"\nmodule = "/m.so"\ntoken = "t"\nkey = "k"\npin_file = "/pin"\n'
URI = '[[backend]]\ntype = "pkcs11"\nmodule = "/m.so"\npin_file = "/pin"\nuri = "pkcs11:{}"\n'
WHOLE = f'socket = "kms.sock"\noutage_grace = "1h30m"\n[cache]\nsize = 5\n{VAULT}{HSM}'
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines and spaces": lambda text: f"\n {text.rstrip()} \n\n".encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_was_saved(folder, save):
    (folder / "config.toml").write_bytes(save(WHOLE))
    config = ConfigSource(folder / "config.toml").load()
    assert (config.outage_grace, config.cache.size, config.address.name) == (5400, 5, str(folder / "kms.sock"))
    assert config.backend[0].auth.token_file == folder / "token"
    (folder / "token").write_bytes(save("s3 crét\n"))
    assert read_secret(folder / "token", "PIN file").value == "s3 crét"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        (b"s3cret\ns3cret\n", "several lines"),
        ("s3cret\u200b".encode(), "invisible"),
        (b"s3cr\xe9t", "not UTF-8"),
        ("s3cret".encode("utf-16"), "save it as UTF-8"),
        ("s3cret".encode("utf-16-le"), "zero bytes"),
    ],
)
def test_a_doubtful_secret_is_refused_before_it_can_spend_an_attempt(folder, content, cause):
    (folder / "pin").write_bytes(content)
    with pytest.raises(Unavailable, match=cause) as caught:
        read_secret(folder / "pin", "PIN file")
    assert "s3cr" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sockt = 1", "unknown setting 'sockt'; did you mean socket?"),
        ("[cache]\nkey_hierarchy = true", "'cache.key_hierarchy'; move it above the first [table]"),
        ("refresh_interval = 10", "refresh_interval: expected a duration with a unit"),
        ('refresh_interval = "0s"', "refresh_interval: must be 50ms or more"),
        ('key_hierarchy = "true"', "key_hierarchy: expected bool, got str"),
        ("[cache]\nsize = -1", "cache.size: expected int >= 0"),
        ('socket = "tcp://127.0.0.1:1"', "socket: expected a path"),
        ('metrics_address = ":9464"', "metrics_address: expected a host and a port"),
        ('recovery_public_key = "s3cret"', "recovery_public_key: expected the public key"),
        ('[backend]\ntype = "local"', "write [[backend]], with double brackets"),
        ('[[backend]]\ntype = "aws"', "backend[0].type: expected local, vault, pkcs11 or recovery"),
        ('[[backend]]\nkeyring = "k"', "backend[0].type is required"),
        ("backend = []", "backend: expected array of length >= 1"),
        (VAULT.replace('key = "k"\n', ""), "backend[0].key is required"),
        (VAULT.replace('key = "k"', 'key = "../sys"'), "backend[0].key: expected str matching"),
        (
            VAULT.replace('token_file = "token"', 'token = "s3cret"'),
            "'backend[0].auth.token'; did you mean token_file?",
        ),
        (HSM + 'pin = "s3cret"', "did you mean pin_file?"),
        (f'key_hierarchy = true\n{HSM}key_type = "rsa-2048"', "key_hierarchy: an RSA key cannot derive"),
        (HSM + 'uri = "pkcs11:object=k"', "backend[0].token: `uri` says this already"),
        (HSM.replace('token = "t"\n', ""), "backend[0].token is required"),
        (URI.format("object=k?pin-value=s3cret"), "backend[0].uri: it holds the PIN"),
        (URI.format("token=t"), "it needs object=LABEL"),
        (URI.format("object=k;objekt=s3cret"), "'objekt' is not supported"),
        (URI.format("object=k;id=%0"), "% only before two hex digits"),
        (VAULT + "address = []", "backend[0].address: expected array of length >= 1"),
        (VAULT + VAULT, "backend[1]: repeats an earlier backend"),
        ("socket = \u201cs3cret\u201d", "line 1, column 10); use straight quotes"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_repeated(text, message):
    with pytest.raises(ConfigError) as caught:
        parse(text, Path("/config.toml"))
    assert message in str(caught.value) and "s3cret" not in str(caught.value)


@given(edits(WHOLE))
def test_any_edit_gives_a_usable_config_or_a_config_error(text):
    with contextlib.suppress(ConfigError):
        config = parse(text, Path("/config.toml"))
        assert config.policy.refresh_interval > 0 and config.address.name.startswith("/")


@given(st.text(min_size=1, max_size=64), st.text(), st.binary(max_size=20))
def test_a_uri_gives_back_whatever_was_escaped_into_it(label, token, object_id):
    uri = Pkcs11Uri.parse(f"pkcs11:token={quote(token)};object={quote(label)};id={quote(object_id)}")
    assert (uri.token, uri.label, uri.object_id) == ({"token": token}, label, object_id)


def test_the_flag_comes_before_the_variable_before_the_default_file_before_the_defaults(folder, monkeypatch):
    monkeypatch.setattr(load, "DEFAULT_PATH", folder / "default")
    config = ConfigSource().load()
    assert (config.address.name, config.backend[0].keyring) == (
        "/run/kmsplugin/kms.sock",
        Path("/var/lib/kmsplugin/keyring.json"),
    )
    for name in ("default", "variable", "flag"):
        (folder / name).write_text(f'socket = "unix:///{name}"\n{VAULT}')
    assert ConfigSource().load().address.name == "/default"
    monkeypatch.setenv("KMSPLUGIN_CONFIG", str(folder / "variable"))
    assert ConfigSource().load().address.name == "/variable"
    assert ConfigSource(folder / "flag").load().address.name == "/flag"
    overridden = ConfigSource(folder / "flag", "/own", Path("/k")).load()
    assert (overridden.address.name, overridden.backend) == ("/own", (schema.LocalConfig(Path("/k")),))
    with pytest.raises(ConfigError, match="No such file"):
        ConfigSource(folder / "absent").load()
    (folder / "flag").write_text("")
    with pytest.raises(ConfigError, match="is empty"):
        ConfigSource(folder / "flag").load()


def test_the_reference_names_every_setting():
    documented = set(re.findall(r"`\[?(\w+)", (ROOT / "docs/configuration.md").read_text()))
    assert {name for table in schema.Table.__subclasses__() for name in table.__struct_fields__} <= documented


def test_every_config_in_the_docs_is_valid():
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r"```toml\n(.*?)```", pages, re.S)
    assert len(blocks) >= 5
    for block in blocks:
        assert parse(block, Path("/etc/kmsplugin/config.toml")).backend
