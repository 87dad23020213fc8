"""The EncryptionConfiguration that we print keeps everything readable."""

import json
import shlex

import pytest
import yaml

from kmsplugin.tool.encryption.document import IDENTITY
from tests.harness.providers import AESCBC, SECRET, document, kms


def printed(plugin, *flags, existing=None, **options):
    if existing is not None:
        (plugin.folder / "old.yaml").write_bytes(existing.encode() if isinstance(existing, str) else existing)
        flags += ("--from", plugin.folder / "old.yaml")
    done = plugin.run("encryption-config", *flags, **options)
    return done.stderr if done.returncode else yaml.safe_dump(yaml.safe_load(done.stdout))


def flat(text):
    return [(rule["resources"], rule["providers"]) for rule in yaml.safe_load(text)["resources"]]


def test_a_new_config_writes_with_us_and_still_reads_plaintext(plugin):
    ours = kms("kmsplugin", plugin.socket)
    assert flat(printed(plugin)) == [(["secrets"], [ours, IDENTITY])]
    assert flat(printed(plugin, "--read-only")) == [(["secrets"], [IDENTITY, ours])]
    flags = (
        "--resource",
        "secrets",
        "--resource",
        "*.",
        "--resource",
        "*.example.com",
        "--name",
        "own",
        "--no-identity",
    )
    assert flat(printed(plugin, *flags)) == [(["*.", "*.example.com"], [kms("own", plugin.socket)])]
    for name, cause in (("*", "bare *"), ("Secrets", "lower case"), ("secrets.*", "no resource")):
        assert cause in printed(plugin, "--resource", name, code=2)


def test_a_rollout_goes_from_reading_to_writing_to_off(plugin):
    ours, both = kms("kmsplugin", plugin.socket), ["secrets", "tokens.example.com"]
    existing = document(("secrets configmaps", AESCBC))
    first = printed(plugin, "--read-only", *(f"--resource={name}" for name in both), existing=existing)
    rest = (["configmaps"], [AESCBC])
    assert flat(first) == [(both[1:], [IDENTITY]), (both, [AESCBC, ours, IDENTITY]), rest]
    second = printed(plugin, existing=first)
    assert flat(second) == [(both, [ours, AESCBC, IDENTITY]), rest]
    assert printed(plugin, existing=second) == second
    assert flat(printed(plugin, "--drop-old", "--no-identity", existing=second)) == [(both, [ours]), rest]
    assert flat(printed(plugin, "--off", existing=second)) == [(both, [IDENTITY, ours, AESCBC]), rest]


def test_a_provider_at_our_socket_keeps_its_name_and_another_is_not_taken_over(plugin):
    theirs = kms("vault-kubernetes-kms", plugin.socket)
    assert flat(printed(plugin, existing=document(("secrets", theirs)))) == [(["secrets"], [theirs])]
    assert "another endpoint" in printed(plugin, existing=document(("secrets", kms("kmsplugin", "/else"))), code=2)


def test_a_file_is_read_however_it_was_saved_and_no_error_shows_its_key(plugin):
    text = document(("secrets", AESCBC, IDENTITY))
    expected = printed(plugin, existing=text)
    assert printed(plugin, existing=f"---\n{text}---\n".replace("\n", "\r\n").encode("utf-8-sig")) == expected
    older = yaml.safe_load(text) | {"apiVersion": "v1", "kind": "EncryptionConfig"}
    assert printed(plugin, existing=json.dumps(older, indent="\t")) == expected
    assert "name: '2024-01-01'" in printed(plugin, existing=text.replace("key1", "2024-01-01"))
    for damaged, cause in [
        ("", "empty"),
        (text.replace(SECRET, ""), "needs a name and a secret"),
        (text.replace(f"secret: {SECRET}", f"secret: {SECRET}: x"), "not valid YAML at line"),
        (text.replace("      - name", "\t- name").replace("  - identity", "\t- identity"), "not tabs"),
        (text.replace("identity: {}", "identity:"), "identity takes {}"),
        (text + "resources: []\n", "repeats a field"),
        (text.replace("EncryptionConfiguration", "Pod"), "kind: EncryptionConfiguration"),
    ]:
        message = printed(plugin, existing=damaged, code=2)
        assert cause in message and SECRET[:10] not in message


@pytest.mark.parametrize(
    ("rules", "finding"),
    [
        (lambda ours: [("secrets", kms("kmsplugin", "/else.sock"))], "the file has unix:///else.sock"),
        (lambda ours: [("*.*", AESCBC), ("secrets", ours)], "secrets in rule 2 is masked"),
        (lambda ours: [("secrets", IDENTITY, ours)], "stores secrets in plaintext"),
        (lambda ours: [("secrets", ours), ("configmaps", ours)], "used twice"),
        (lambda ours: [("configmaps", ours)], "stores secrets in plaintext"),
        (lambda ours: [("events", IDENTITY), ("*.*", ours, IDENTITY)], None),
    ],
)
def test_doctor_finds_what_keeps_a_file_from_encrypting(plugin, rules, finding):
    plugin.run("key", "init")
    (plugin.folder / "enc.yaml").write_text(document(*rules(kms("kmsplugin", plugin.socket))))
    result = plugin.json("doctor", "--encryption-config", plugin.folder / "enc.yaml", code=1 if finding else 0)
    failures = [each["message"] for each in result["findings"] if each["level"] == "failure"]
    assert finding in failures[0] if finding else not failures


@pytest.mark.parametrize(
    "rules",
    [
        lambda ours: [("secrets", ours), ("configmaps", AESCBC)],
        lambda ours: [("secrets", ours), ("*.example.com", IDENTITY, AESCBC)],
        lambda ours: [("secrets configmaps", AESCBC)],
        lambda ours: [("configmaps", ours)],
        lambda ours: [("secrets", IDENTITY, ours)],
        lambda ours: [("secrets", kms("kmsplugin", "/else.sock"))],
        lambda ours: [("secrets", kms("another", "/else.sock"))],
    ],
)
@pytest.mark.slow
def test_each_command_that_doctor_prints_clears_its_finding(plugin, rules):
    plugin.run("key", "init")
    file = plugin.folder / "a file.yaml"

    def findings(text):
        file.write_text(text)
        found = plugin.json("doctor", "--encryption-config", file, code=None)["findings"]
        return {
            each["message"]: each["mend"] for each in found if each["check"] == "encryption config" and each["mend"]
        }

    text = document(*rules(kms("kmsplugin", plugin.socket)))
    before = findings(text)
    assert before
    for message, mend in before.items():
        file.write_text(text)
        assert message not in findings(plugin.run(*shlex.split(mend.split("`")[1])[1:]).stdout)
