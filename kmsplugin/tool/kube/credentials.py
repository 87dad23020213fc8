"""What proves a kubeconfig's user to an apiserver: headers, and perhaps a client certificate."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from urllib.parse import quote

import msgspec

from kmsplugin.daemon.errors import ConfigError, KmsError, printable
from kmsplugin.daemon.files import read_secret
from kmsplugin.daemon.tls import Pem
from kmsplugin.tool.kube.kubeconfig import EntryOrigin, Exec, Target

_TOKEN_FILE_PERIOD = 60.0


@dataclass(frozen=True)
class Credential:
    authorization: str = field(default="", repr=False)
    pair: tuple[Pem, Pem] | None = None
    expires: float = float("inf")


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Issued


class Credentials:
    """Gives the user's credential to many threads, and gets a new one when it has expired or been rejected."""

    def __init__(self, target: Target) -> None:
        self._target, self._user, self._origin = target, target.user, target.user_origin
        self._lock = threading.Lock()
        self.impersonation = self._impersonation()
        # kubectl sends no credential to a server that has no TLS.
        self._secure = target.cluster.server.startswith("https:")
        self._current = self._fetch()

    def current(self) -> Credential:
        with self._lock:
            if time.time() >= self._current.expires:
                self._current = self._fetch()
            return self._current

    def renew(self, rejected: Credential) -> bool:
        """Whether there is now another one to try."""
        with self._lock:
            if self._current == rejected:
                self._current = self._fetch()
            return (self._current.authorization, self._current.pair) != (rejected.authorization, rejected.pair)

    def _fetch(self) -> Credential:
        user, origin = self._user, self._origin
        if not self._secure:
            return Credential()
        cert = pem_of(origin, "client-certificate", user.client_certificate, user.client_certificate_data)
        key = pem_of(origin, "client-key", user.client_key, user.client_key_data) if cert else None
        pair = (cert, key) if cert and key else None
        if user.token_file and user.username:
            raise origin.error("it has both a tokenFile and a username")
        if user.token_file and (not user.token or os.access(origin.path(user.token_file), os.R_OK)):
            try:
                token = read_secret(origin.path(user.token_file), "tokenFile").value
            except KmsError as error:
                raise origin.error(str(error)) from None
            return Credential(self._bearer(token, "tokenFile"), pair, time.time() + _TOKEN_FILE_PERIOD)
        if user.token:
            return Credential(self._bearer(user.token, "token"), pair)
        if user.username:
            return Credential("Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode(), pair)
        if user.auth_provider:
            if user.auth_provider.name != "oidc" or "id-token" not in user.auth_provider.config:
                raise origin.error("of auth-provider, only oidc with an id-token is supported; use an exec plugin")
            return Credential(self._bearer(user.auth_provider.config["id-token"], "id-token"), pair)
        return self._run_plugin(user.exec) if user.exec and not pair else Credential("", pair)

    def _run_plugin(self, plugin: Exec) -> Credential:
        origin, terminal = self._origin, sys.stdin is not None and sys.stdin.isatty()
        if plugin.interactive_mode == "Always" and not terminal:
            raise origin.error("exec.interactiveMode is Always, and there is no terminal")
        interactive = terminal and plugin.interactive_mode != "Never"
        spec = {"interactive": interactive} | ({"cluster": self._cluster_info()} if plugin.provide_cluster_info else {})
        info = json.dumps({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec})
        environment = os.environ | {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": info}
        command = str(origin.path(plugin.command)) if os.sep in plugin.command else plugin.command
        try:
            stdin = None if interactive else subprocess.DEVNULL
            done = subprocess.run([command, *plugin.args], env=environment, stdin=stdin, stdout=subprocess.PIPE)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "its args or env cannot be passed"
            raise origin.error(
                printable(f"cannot run exec.command {command}: {cause}. {plugin.install_hint}")
            ) from None
        if done.returncode:
            raise origin.error(f"exec.command {command} failed with exit code {done.returncode}")
        try:
            answer = msgspec.json.decode(done.stdout, type=_ExecCredential)
        except ValueError:
            answer = _ExecCredential("", _Issued())
        issued, name = answer.status, f"the output of exec.command {command}"
        if answer.api_version != plugin.api_version or not (issued.token or issued.client_certificate_data):
            raise origin.error(f"{name} is no ExecCredential of its apiVersion")
        pair = Pem(name, issued.client_certificate_data.encode()), Pem(name, issued.client_key_data.encode())
        return Credential(
            self._bearer(issued.token, name) if issued.token else "",
            pair if issued.client_certificate_data else None,
            issued.expiration_timestamp.timestamp() if issued.expiration_timestamp else float("inf"),
        )

    def _cluster_info(self) -> dict[str, object]:
        cluster, ca = self._target.cluster, authority_of(self._target)
        settings = (each.extension for each in cluster.extensions if each.name == "client.authentication.k8s.io/exec")
        info = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": base64.b64encode(ca.data).decode() if ca else "",
            "proxy-url": cluster.proxy_url,
            "config": next(settings, None),
        }
        return {name: value for name, value in info.items() if value}

    def _bearer(self, token: str, name: str) -> str:
        if not token.isascii() or not token.isprintable():
            raise self._origin.error(f"{name} holds a line end, or another character that no token has")
        return f"Bearer {token}"

    def _impersonation(self) -> list[tuple[str, bytes]]:
        user = self._user
        headers = [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
        headers += [("Impersonate-Group", group) for group in user.as_groups]
        for name, values in user.as_user_extra.items():
            headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
        headers += [("Impersonate-User", user.as_user)] if user.as_user else []
        if not all(value.isprintable() for _, value in headers):
            raise self._origin.error("`as`, or a field that goes with it, holds a control character")
        return [(name, value.encode()) for name, value in headers]


def authority_of(target: Target) -> Pem | None:
    cluster = target.cluster
    file, data = cluster.certificate_authority, cluster.certificate_authority_data
    return pem_of(target.cluster_origin, "certificate-authority", file, data)


def pem_of(origin: EntryOrigin, name: str, file: str, data: str) -> Pem | None:
    if file:
        return Pem.read(origin.path(file), f"the kubeconfig's {name}", ConfigError)
    try:
        decoded = base64.b64decode(re.sub("[\r\n]", "", data), validate=True)
    except ValueError:
        raise origin.error(f"{name}-data is not base64") from None
    return Pem(f"{name}-data in kubeconfig {origin.file}", decoded) if decoded else None
