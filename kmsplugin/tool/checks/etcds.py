"""Connects to each of a cluster's etcds, from the flags and from the node's own settings."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.files import read_secret
from kmsplugin.tool.etcd.client import Etcd, EtcdUnreachable
from kmsplugin.tool.etcd.dialer import EtcdLogin
from kmsplugin.tool.node.settings import ApiserverSettings


@dataclass(frozen=True)
class EtcdFlags:
    """What the flags and etcdctl's variables say. None leaves it to the node's own settings."""

    endpoints: str | None = None
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    prefix: str | None = None
    user: str | None = None
    password_file: Path | None = None

    def login(self) -> EtcdLogin:
        """As with etcdctl, ETCDCTL_USER may be `name:password`, unless a password is given apart."""
        user, password = self.user or os.environ.get("ETCDCTL_USER", ""), os.environ.get("ETCDCTL_PASSWORD", "")
        if self.password_file is not None:
            password = read_secret(self.password_file, "--etcd-password-file").value
        elif self.user and ":" in self.user:
            raise ConfigError("--etcd-user takes the name alone; put the password in --etcd-password-file")
        if self.password_file and not user:
            raise ConfigError("--etcd-password-file needs --etcd-user")
        if not password:
            user, _, password = user.partition(":")
        if user and not password:
            raise ConfigError("etcd's user needs a password, in --etcd-password-file or ETCDCTL_PASSWORD")
        return EtcdLogin(self.cacert, self.cert, self.key, user, password)


@dataclass
class Stores:
    """One connection to each distinct etcd cluster."""

    etcds: list[Etcd] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    named_by_node: bool = False
    foreign: str = ""

    def has(self, etcd: Etcd) -> bool:
        return any(known.same_cluster(etcd) for known in self.etcds)


def open_stores(flags: EtcdFlags, node: ApiserverSettings | None) -> Stores:
    """--etcd wins over the node's main etcd. If it is that one, the node's other etcds are read too."""
    prefix = flags.prefix or (node.flags.get("etcd-prefix") if node else None) or "/registry"
    given, own = flags.login(), node.etcd_login if node else EtcdLogin()
    pair = given if given.cert or given.key else own
    completed = replace(given, cacert=given.cacert or own.cacert, cert=pair.cert, key=pair.key)
    stores = Stores()
    if flags.endpoints is not None:
        _open_given(stores, flags.endpoints, list(dict.fromkeys([given, completed])), prefix)
    elif node is None or not node.etcds:
        raise ConfigError("no apiserver's settings were found on this machine, so name its etcd with --etcd")
    for at, endpoints in enumerate(node.etcds if node else ()):
        try:
            etcd = _connect(endpoints, [completed, own] if stores.etcds else [completed], prefix)
        except KmsError as error:
            if not stores.etcds:
                raise
            if not (at == 0 and node and node.partly_guessed):
                stores.unread.append(str(error))
            continue
        if at == 0 and stores.etcds and not stores.has(etcd):
            stores.foreign = f"this node's apiserver stores in another, at {etcd.endpoint}"
            break
        stores.named_by_node |= at == 0
        if not stores.has(etcd):
            stores.etcds.append(etcd)
    if all(etcd.empty for etcd in stores.etcds):
        first = stores.etcds[0]
        raise KmsError(f"etcd at {first.endpoint} holds nothing under {first.prefix}; check --etcd-prefix")
    return stores


def _open_given(stores: Stores, endpoints: str, logins: Sequence[EtcdLogin], prefix: str) -> None:
    silent: dict[str, EtcdUnreachable] = {}
    for endpoint in filter(None, map(str.strip, endpoints.split(","))):
        try:
            etcd = _connect([endpoint], logins, prefix)
        except EtcdUnreachable as error:
            silent[endpoint] = error
            continue
        if not stores.has(etcd):
            stores.etcds.append(etcd)
    if not stores.etcds:
        raise next(iter(silent.values()), ConfigError("--etcd names no endpoint"))
    if silent:
        # A member that is down hides nothing. Any other endpoint may be an etcd of its own.
        members = {_place(url) for etcd in stores.etcds for url in etcd.member_urls()}
        stores.unread += [str(error) for endpoint, error in silent.items() if _place(endpoint) not in members]


def _connect(endpoints: Sequence[str], logins: Sequence[EtcdLogin], prefix: str) -> Etcd:
    problems = []
    for endpoint in endpoints:
        for login in dict.fromkeys(logins):
            try:
                return Etcd(endpoint, login, prefix)
            except EtcdUnreachable as error:
                problems.append(error)
    raise problems[0]


def _place(url: str) -> str:
    return url.rpartition("://")[2].rstrip("/")
