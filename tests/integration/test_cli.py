"""What all commands have in common."""

import json
import subprocess
import sys

import pytest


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
    assert json.loads(done.stdout) == {"ok": False, "error": done.stderr.removeprefix("kmsplugin: ").strip()}


def test_no_process_of_ours_can_be_dumped():
    ask = "import ctypes; from kmsplugin.daemon.linux import *; forbid_core_dumps(); print(ctypes.CDLL(None).prctl(3))"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == "0\n"
