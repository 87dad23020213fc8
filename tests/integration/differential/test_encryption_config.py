"""kube-apiserver is the judge of every EncryptionConfiguration."""

import base64
import copy
import json
import random
import re
import shlex
import subprocess

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption import document, edit
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals
from kmsplugin.tool.etcd.resources import SECRETS
from tests.harness.pki import Authority
from tests.harness.processes import free_port, tool
from tests.harness.providers import SECRET
from tests.integration.differential.cases import SCALE, WINDOWS


class Raw(str):
    """A value that goes into the file just as it is spelt."""


NAMES = [
    *shlex.split(r"""key1 "0809" 0809 '017' 017 1_000 0x1F 0o17 0b11 1e3 "1e3" 1e999 .5 1. +1 - 1:30""", posix=False),
    *shlex.split(r"""2024-01-01 12e 0x 1_ _1 y "y" Off oN ~ null "null" .inf .nan '' = << a:b a#b é""", posix=False),
    *shlex.split(r"""a,b ?a @a `a 99999999999999999999 -0 [a] *none "a\tb" "\u00e9" "\x41" "\/" "\\/" """, posix=False),
    *("0b+1", "0b-1", "'0b+1'", "-0b+1", "0x+1", "0o+1", "0o-7"),
    *("!!str 12", '!!int "3"', "!!binary a2V5", "!own 7", "! 8", "'it''s'", '"a\\ b"', "{a: b}", "&own k", "a # note"),
]
CHOICES = {
    "name": NAMES,
    "secret": [
        *(base64.b64encode(bytes(size)).decode() for size in (8, 16, 24, 33)),
        *("${ENCRYPTION_KEY}", SECRET.rstrip("="), SECRET + "=", f'"{SECRET}\\n"', f'" {SECRET}"', '""', "null"),
        *(f'"{SECRET[:9]}\\r\\n{SECRET[9:]}"', SECRET.replace("c2", "-_"), SECRET[:-2] + "N=", "1" * 32),
    ],
    "timeout": shlex.split(
        "3 '3' 0s 0 -1s +1s 1m2s .5s 1.s 1d 1S 3\u00b5s 0.1ns '3 s' null '' 9999999h s", posix=False
    ),
    "cachesize": ["0", "100", "-1", "null", "'1'"],
    "apiVersion": ["v1", "v2", "V2", "v3", "null", "''", "2", "apiserver.config.k8s.io/v1beta1"],
    "kind": ["EncryptionConfig", "encryptionconfiguration", "null"],
    "endpoint": shlex.split(
        "'' null /a unix:/a unix:a unix://a UNIX:///a tcp://a:1 unix:///a%zz unix://a:b/c", posix=False
    ),
    "resource": [
        *shlex.split(
            "'*' '*.' '*.*' '*.apps' secrets secrets. Secrets a_b 'a,b' '' null 1 secrets.* *.x É", posix=False
        ),
        *(
            "events",
            "events.events.k8s.io",
            "'*.events.k8s.io'",
            "ingresses.extensions",
            "apiserveripinfo",
            "pods.apps",
        ),
    ],
}


def places(node, path=()):
    yield path, node
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from places(item, (*path, key))


def block(node, indent=""):
    if not isinstance(node, dict | list) or not node:
        return f" {flow(node)}\n"
    rows = ((f"{key}:", item) for key, item in node.items()) if isinstance(node, dict) else (("-", i) for i in node)
    return "\n" + "".join(indent + head + block(item, indent + "  ") for head, item in rows)


def flow(node):
    if isinstance(node, dict):
        return "{" + ", ".join(f'"{key}": {flow(item)}' for key, item in node.items()) + "}"
    if isinstance(node, list):
        return "[" + ", ".join(map(flow, node)) + "]"
    return node if isinstance(node, Raw) else json.dumps(node)


def sound(socket):
    def keys():
        return {"keys": [{"name": "key1", "secret": SECRET}]}

    kms = {"apiVersion": "v2", "name": "own", "endpoint": f"unix://{socket}", "timeout": "50ms"}
    rules = [
        {"resources": ["secrets", "configmaps"], "providers": [{"kms": kms}, {"aescbc": keys()}, {"identity": {}}]},
        {"resources": ["*.example.com"], "providers": [{"secretbox": keys()}, {"aesgcm": keys()}]},
    ]
    return {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": rules}


def change(dice, tree):
    containers = [node for _, node in places(tree) if isinstance(node, dict | list) and node]
    slots = [(node, key) for node in containers for key in (node if isinstance(node, dict) else range(len(node)))]
    node, key = dice.choice(slots)
    kind = "resource" if isinstance(node[key], str) and isinstance(key, int) else key
    if kind in CHOICES and dice.random() < 0.8:
        node[key] = Raw(dice.choice(CHOICES[kind]))
    elif isinstance(node, list):
        dice.choice(
            [node.pop, node.reverse, lambda: node.append(copy.deepcopy(node[key])), lambda: node.append(None)]
        )()
    elif dice.random() < 0.7:
        node[dice.choice([key, key.title(), "timout", "aescbc", "metadata"])] = dice.choice([None, {}, [], "x"])
    else:
        node["cachesize"] = Raw(dice.choice(CHOICES["cachesize"]))


def generate(dice, socket):
    tree = sound(socket)
    for _ in range(dice.choice([0, 0, 1, 1, 1, 1, 2])):
        change(dice, tree)
    text = dice.choice([block(tree)[1:]] * 4 + [flow(tree) + "\n", "# flow\n" + flow(tree)])
    lines = text.split("\n")
    at = dice.randrange(len(lines))
    respellings = [
        *[lambda: text] * 14,
        lambda: text.replace("\n", "\t# a note\n"),
        lambda: text.replace(": ", ":\t"),
        lambda: text.replace("  ", "\t", 1),
        lambda: "\n".join([*lines[:at], dice.choice([lines[at], "\t", "", "# é", "...", "---", "\x0c"]), *lines[at:]]),
        lambda: dice.choice(["---\n", "%YAML 1.1\n---\n", "%YAML 1.2\n---\n", "---\n---\n", "\n\n", "\ufeff"]) + text,
        lambda: text + dice.choice(["---\n", "---\nkind: Pod\n", "...\n", "---\n[\n", "kind: Pod\n", "}"]),
        lambda: text.replace("aescbc:", "aescbc: &k", 1).replace("- \n", "-\n").replace("identity: {}", "aesgcm: *k"),
        lambda: text.replace("aescbc:", "aescbc: &k", 1).replace("identity: {}", "aesgcm: {<<: *k}"),
        lambda: text.replace("aescbc:", "aescbc: &k", 1).replace("aesgcm:", "aesgcm:\n          <<: *k"),
        lambda: text.replace('"', "\u201c", 1).replace(" ", "\u00a0", dice.randrange(2)),
    ]
    others = [lambda text: text.encode("utf-32"), lambda text: text.encode("cp1252", "replace")]
    return dice.choice([*[str.encode] * 24, *WINDOWS.values(), *others])(dice.choice(respellings)())


@pytest.fixture
def loads(folder):
    """Whether the apiserver gets past a file. It then stops on the audit policy, which does not exist."""
    cert, key = Authority(folder).issue("apiserver")

    def ask(data, *flags):
        (folder / "judged").write_bytes(data)
        command = [tool("kube-apiserver"), "--etcd-servers=unix:///absent", f"--secure-port={free_port()}"]
        command += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
        command += [f"--tls-cert-file={cert}", f"--tls-private-key-file={key}", f"--service-account-key-file={cert}"]
        command += [f"--service-account-signing-key-file={key}", "--service-account-issuer=https://127.0.0.1"]
        command += [f"--encryption-provider-config={folder}/judged", f"--audit-policy-file={folder}/absent-policy"]
        said = subprocess.run([*command, *flags], capture_output=True, timeout=60, env={"GOGC": "off"}).stderr
        assert b"absent-policy" in said or re.search(rb"encryption|judged|KMS|error while parsing|masked", said), said
        return b"absent-policy" in said, said[-400:]

    return ask


def read(data, folder, apiserver_options=ApiserverOptions()):  # noqa: B008
    try:
        rules = document.parse(data, folder)
    except ConfigError as error:
        return None, str(error)
    problem = next(refusals(rules, apiserver_options), None)
    return (None, problem) if problem else (rules, "")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_we_read_what_it_loads_refuse_what_it_refuses_and_print_only_what_it_loads(daemon, loads, folder, seed):
    dice, verdicts, disagreements = random.Random(seed), [], []
    for number in range(30 * SCALE):
        data = generate(dice, daemon.socket)
        (rules, problem), (loaded, said) = read(data, folder), loads(data)
        verdicts.append(loaded)
        assert SECRET[:12] not in problem
        if (rules is not None) != loaded:
            disagreements.append((data, problem, said))
        elif loaded:
            assert read(document.dump(rules).encode(), folder)[0] == rules
            if number % 3 == 0:
                edited = edit.add_plugin(rules, [SECRETS], SocketAddress(str(daemon.socket)), ApiserverOptions())
                assert loads(document.dump(edited.rules).encode())[0]
    assert not disagreements
    assert 0.15 < sum(verdicts) / len(verdicts) < 0.85


def test_the_apiservers_flags_decide_on_kms_v1(daemon, loads, folder):
    tree = sound(daemon.socket)
    kms = tree["resources"][0]["providers"][0]["kms"]
    del kms["apiVersion"]
    tree["resources"][1]["providers"].append({"kms": kms})
    gate, reload = "--feature-gates=KMSv1=true", "--encryption-provider-config-automatic-reload=true"
    for flags, expected in (((), False), ((gate,), True), ((gate, reload), False)):
        data = json.dumps(tree).encode()
        ours = read(data, folder, ApiserverOptions(gate in flags, reload in flags))[0] is not None
        assert ours == loads(data, *flags)[0] == expected


def test_each_spelling_of_a_keys_name_means_to_us_what_it_means_to_the_apiserver(daemon, etcd, new_apiserver, folder):
    """A Secret is stored under the name that we read. The apiserver must open each, by the file and by our copy."""
    tree, expected = sound(daemon.socket), {}
    keys = tree["resources"][0]["providers"] = []
    for number, spelling in enumerate(NAMES):
        entry = {"name": Raw(spelling), "secret": base64.b64encode(key := bytes([number]) * 32).decode()}
        keys.append({"aesgcm": {"keys": [entry]}})
        if (rules := read(block(tree).encode(), folder)[0]) is None:
            keys.pop()
            continue
        name, place = rules[0].providers[-1]["aesgcm"]["keys"][0]["name"], f"/registry/secrets/default/s{number}"
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"s{number}"}, "data": {"value": "eA=="}}
        sealed = bytes(12) + AESGCM(key).encrypt(bytes(12), json.dumps(body).encode(), place.encode())
        etcd.put(place, f"k8s:enc:aesgcm:v1:{name}:".encode() + sealed)
        expected[f"s{number}"] = "x"
    api = new_apiserver(block(tree))
    assert api.secrets() == expected and len(expected) > 25
    assert api.start(daemon.run("encryption-config", "--from", api.encryption_config).stdout).secrets() == expected


@pytest.mark.slow
def test_the_commands_fail_what_it_refuses_and_take_what_windows_saves(daemon, etcd, folder):
    text, file = block(sound(daemon.socket)), folder / "encryption.yaml"
    etcd.put("/registry/namespaces/default", b"{}")
    for wrong, cause in (
        (text.replace(SECRET, "${ENCRYPTION_KEY}"), "fills in no variables"),
        (text.replace("timeout", "timout"), "did you mean timeout?"),
        (text.replace('"50ms"', "3"), "timeout: expected str, got int"),
        (text.replace('apiVersion: "v2"', "cachesize: 5"), "lacks apiVersion: v2"),
        (text.replace(f'secret: "{SECRET}"', f"secret:{SECRET}: x"), "a space after each colon"),
    ):
        file.write_text(wrong)
        assert cause in daemon.run("doctor", "--encryption-config", file, code=1).stdout
        assert cause in daemon.run("check", *etcd.flags, "--next-encryption-config", file, code=1).stdout
        refused = daemon.run("encryption-config", "--from", file, code=2)
        assert cause in refused.stderr and SECRET[:12] not in refused.stderr and not refused.stdout
    for name in ("events.events.k8s.io", "*.extensions", "apiserveripinfo"):
        assert "would refuse" in daemon.run("encryption-config", "--resource", name, code=2).stderr

    file.write_text(text)
    file.chmod(0o644)
    clean = daemon.run("encryption-config", "--from", file).stdout
    for save in WINDOWS.values():
        file.write_bytes(save(text))
        assert daemon.run("encryption-config", "--from", file).stdout == clean
        assert f"{file} is world-readable" in daemon.run("doctor", "--encryption-config", file).stdout
