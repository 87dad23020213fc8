"""What all commands have in common."""

import json
import shutil
import subprocess
import sys

import pytest

from kmsplugin.daemon.codes import Code
from tests.harness.plugin import cli, save_secret


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("status",), 1),
        (("key", "rotate"), 1),
        (("key", "activate", "zero"), 2),
        (("key", "rotate", "--token-file", "token"), 2),
        (("key", "retire", "1"), 2),
        (("verify",), 2),
        (("verify", "--etcd", "ftp://x"), 2),
        (("reencrypt", "--namespace", "a,b"), 2),
        (("rotate-keys", "--wait", "5"), 2),
    ],
)
def test_an_error_is_a_line_or_two_and_has_one_json_shape(plugin, arguments, code):
    done = plugin.run(*arguments, "--json", code=code)
    assert done.stderr.startswith("kmsplugin: ") and len(done.stderr.splitlines()) <= 2
    said = json.loads(done.stdout)
    assert said.pop("code") in set(Code)
    assert said == {"ok": False, "error": done.stderr.removeprefix("kmsplugin: ").strip()}


def test_no_process_of_ours_can_be_dumped():
    ask = "import ctypes; from kmsplugin.daemon.linux import *; forbid_core_dumps(); print(ctypes.CDLL(None).prctl(3))"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == "0\n"


def test_a_keyring_that_is_named_is_the_one_that_is_tested(daemon, new_plugin, etcd, folder):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    (other := new_plugin()).run("key", "init")
    daemon.run("verify", *etcd.flags, "--keyring", shutil.copy(daemon.keyring, folder / "backup.json"))
    daemon.run("status", "--keyring", folder / "backup.json")
    for command in (
        ("verify", *etcd.flags),
        ("check", *etcd.flags),
        ("status",),
        ("reencrypt",),
        ("enable",),
        ("disable",),
    ):
        # `check` would take another test's apiserver for this node's.
        wrong, absent = (
            daemon.run(*command, "--keyring", each, code=1, off_node=True)
            for each in (other.keyring, folder / "absent")
        )
        assert "no configured backend has key id" in wrong.stdout or f"does not use {other.keyring}" in wrong.stderr
        assert "No such file" in absent.stdout + absent.stderr


@pytest.mark.slow
def test_a_flag_that_would_have_no_effect_is_refused(daemon, etcd, folder):
    cli("recovery-key", key := folder / "key.pem")
    for arguments, cause in (
        (("encryption-config", "--keyring", key), "--keyring would have no effect"),
        (("encryption-config", "--kubeconfig", key), "--kubeconfig would have no effect"),
        (("encryption-config", "--apiserver-manifest", folder / "absent"), "cannot read"),
        (("verify", "--recovery-key", key, "--server", "https://a"), "--server would have no effect"),
        (("check", "--next-config", daemon.config, "--keyring", key), "--keyring would have no effect"),
        (("check", *etcd.flags, "--etcd-password-file", daemon.config.with_name("password")), "needs --etcd-user"),
        (("key", "list", "--token-file", key), "is for a Vault backend"),
        (("key", "export", "--recovery-key", key), "not sealed"),
        (("key", "seal", "--recovery-key", key), "not sealed"),
        (("key", "import", daemon.keyring, "--recovery-key", key), "not sealed"),
    ):
        save_secret(daemon.config.with_name("password"), "secret")
        assert cause in daemon.run(*arguments, code=2).stderr
    assert "no such file" in cli("status", "--socket", daemon.socket, "--config", folder / "absent", code=2).stderr
