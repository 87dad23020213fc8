"""A node's kmsplugin, driven as its users drive it: a config file, commands, signals and the socket."""

import copy
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import requests
from prometheus_client.parser import text_string_to_metric_families

from kmsplugin.daemon.rpc import kms_pb2, kms_pb2_grpc
from tests.harness.processes import Process, unshare, wait_until

COMMAND = os.environ.get("KMSPLUGIN_TEST_COMMAND") or str(Path(sys.executable).with_name("kmsplugin"))
DEK = bytes(range(100, 132))


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {toml(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def save_secret(path, text):
    draft = path.with_name(path.name + ".draft")
    draft.touch(0o600)
    draft.write_text(text + "\n")
    return draft.replace(path)


def cli(*arguments, code=0, env=None, within=(), off_node=False, **options):
    """`off_node` hides this machine's processes, so that the command finds no apiserver by itself."""
    within = unshare("--pid", "--fork", "--mount-proc") if off_node else within
    done = subprocess.run(
        [*map(str, within), COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=360,
        **options,
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}: {done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr and not re.search(r"unexpected \w+ at ", done.stderr), done.stderr
    return done


def refusal(call, *arguments, **options):
    """The code's name and the text of a call that must fail."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


def healthz(plugin, *backends, **settings):
    """What a daemon that starts with these settings says, once its backend has answered or failed."""
    plugin.configure(*backends, **settings).restart(healthy=False)
    return plugin.wait_for(lambda status: "no answer yet" not in status.healthz).healthz


class Plugin:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.socket = folder / "kms.sock"
        self.keyring = folder / "keyring.json"
        self.config = folder / "config.toml"
        self.local = {"type": "local", "keyring": self.keyring}
        self.env = {}
        self.process = None
        self.settings = {"socket": self.socket, "refresh_interval": "200ms"}
        self.configure(self.local)

    def configure(self, *backends, **settings):
        self.settings |= settings | ({"backend": list(backends)} if backends else {})
        lines = [f"{name} = {toml(value)}\n" for name, value in self.settings.items() if value is not None]
        self.config.write_text("".join(lines))
        return self

    def draft(self, *backends, **settings):
        """Writes next.toml: today's config with these changes."""
        later = copy.copy(self)
        later.settings, later.config = dict(self.settings), self.folder / "next.toml"
        return later.configure(*backends, **settings).config

    def run(self, *arguments, **options):
        return cli(*arguments, "--config", self.config, **{"env": self.env} | options)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def spawn(self, *arguments, command=(COMMAND,), **options):
        serve = [*command, "serve", "--config", self.config, *arguments]
        self.process = Process(serve, self.folder / "daemon.log", self.env, **options)
        self.connect(f"unix:{self.socket}")

    def connect(self, target):
        pauses = {"grpc.initial_reconnect_backoff_ms": 100, "grpc.max_reconnect_backoff_ms": 100}
        options = [("grpc.use_local_subchannel_pool", 1), *pauses.items()]
        self.channel = grpc.insecure_channel(target, options)
        self.stub = kms_pb2_grpc.KeyManagementServiceStub(self.channel)

    def start(self, *arguments, healthy=True, **options):
        self.spawn(*arguments, **options)
        self.process.wait_until(self._answers, "the socket answered")
        if healthy:
            self.wait_for(lambda status: status.healthz == "ok")
        return self

    def stop(self):
        self.process.signal(signal.SIGTERM)
        return self.process.popen.wait(30)

    def kill(self):
        if self.process:
            self.process.kill()

    def restart(self, **options):
        self.kill()
        return self.start(**options)

    def reload(self, *backends, event="reload", **settings):
        self.configure(*backends, **settings)
        return self.hang_up(event)

    def hang_up(self, event="reload"):
        before = len(self.logs(event))
        self.process.signal(signal.SIGHUP)
        return self.process.wait_until(lambda: self.logs(event)[before:], f"a {event} line")[0]

    def status(self):
        return self.stub.Status(kms_pb2.StatusRequest(), timeout=10)

    def wait_for(self, condition):
        return wait_until(lambda: condition(status := self.status()) and status, lambda: f"other than {self.status()}")

    def wait_for_state(self, state):
        """Waits for the writing backend's newest state line to say `state`."""

        def newest():
            lines = [line for line in self.logs("state") if line["key_id"] is not None]
            return lines and lines[-1]["state"] == state and lines[-1]

        return self.process.wait_until(newest, f"the state was {state}")

    def encrypt(self, plaintext=DEK, uid="test", timeout=10):
        return self.stub.Encrypt(kms_pb2.EncryptRequest(plaintext=plaintext, uid=uid), timeout=timeout)

    def decrypt(self, wrapped, timeout=10, **changes):
        return self.stub.Decrypt(decrypt_request(wrapped, **changes), timeout=timeout).plaintext

    def logs(self, event=None):
        """Reading the log also shows that every line is JSON."""
        lines = [json.loads(line) for line in self.process.log.read_text().split("\n")[:-1]]
        return [line for line in lines if event in (None, line["event"])]

    def get(self, path):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://{self.settings['metrics_address']}{path}", timeout=10)

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def _answers(self):
        try:
            return self.status()
        except grpc.RpcError:
            return None


def decrypt_request(wrapped, **changes):
    fields = {"ciphertext": wrapped.ciphertext, "key_id": wrapped.key_id, "annotations": wrapped.annotations}
    return kms_pb2.DecryptRequest(**fields | changes)
