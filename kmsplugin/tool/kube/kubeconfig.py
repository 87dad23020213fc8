"""Finds the cluster and the user in kubeconfig files, as kubectl does. What it cannot do alike is an error by name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from kmsplugin.daemon.config import shapes
from kmsplugin.daemon.errors import ConfigError, quoted
from kmsplugin.tool import goyaml


@dataclass(frozen=True)
class KubeAccess:
    kubeconfig: Path | None = None
    context: str | None = None
    qps: float = 0
    parallel: int = 16
    patient: bool = True  # Whether to wait for an apiserver that is restarting or overloaded.

    @property
    def files(self) -> list[Path]:
        """The kubeconfigs that kubectl would look for."""
        listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
        return [self.kubeconfig] if self.kubeconfig else listed or [Path.home() / ".kube/config"]

    @property
    def in_environment(self) -> bool:
        """Whether kubectl would find a kubeconfig without a flag."""
        return bool(os.environ.get("KUBECONFIG")) or os.path.exists(Path.home() / ".kube/config")  # noqa: PTH110


_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")


class _Kebab(msgspec.Struct, rename="kebab"):
    pass


class Extension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class Cluster(_Kebab):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    extensions: list[Extension] = []


class Variable(msgspec.Struct):
    name: str = ""
    value: str = ""


class Exec(msgspec.Struct, rename="camel"):
    command: str = ""
    api_version: str = ""
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = ""


class AuthProvider(msgspec.Struct):
    name: str = ""
    config: dict[str, str] = {}


class User(_Kebab):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None


class _Context(msgspec.Struct):
    cluster: str = ""
    user: str = ""


class _NamedCluster(msgspec.Struct):
    name: str = ""
    cluster: Cluster = msgspec.field(default_factory=Cluster)


class _NamedContext(msgspec.Struct):
    name: str = ""
    context: _Context = msgspec.field(default_factory=_Context)


class _NamedUser(msgspec.Struct):
    name: str = ""
    user: User = msgspec.field(default_factory=User)


class _File(_Kebab):
    api_version: Literal["", "v1"] = msgspec.field(default="", name="apiVersion")
    kind: Literal["", "Config"] = ""
    current_context: str = ""
    clusters: list[_NamedCluster] = []
    contexts: list[_NamedContext] = []
    users: list[_NamedUser] = []


@dataclass(frozen=True)
class EntryOrigin:
    """Where an entry came from. Its relative paths start at that file's folder."""

    file: Path
    entry: str

    def path(self, text: str) -> Path:
        return Path(os.path.normpath(self.file.absolute().parent / text))

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"kubeconfig {self.file}, {self.entry}: {problem}")


@dataclass(frozen=True)
class Target:
    cluster: Cluster
    cluster_origin: EntryOrigin
    user: User = field(repr=False)
    user_origin: EntryOrigin
    cluster_name: str


def load(access: KubeAccess) -> Target:
    files = list(_files(access))
    names = ", ".join(str(path) for path, _ in files)

    def first(kind: str, name: str) -> tuple[Any, EntryOrigin] | None:
        """Of several files, the first to have a name gives the whole entry."""
        for path, file in files:
            for entry in getattr(file, f"{kind}s"):
                if entry.name == name:
                    return getattr(entry, kind), EntryOrigin(path, f"{kind} {quoted(name)}")
        return None

    name = access.context or next((file.current_context for _, file in files if file.current_context), "")
    if not name:
        raise ConfigError(f"kubeconfig {names} has no current-context; name one with --context")
    if (context := first("context", name)) is None:
        known = sorted({quoted(entry.name) for _, file in files for entry in file.contexts})[:10]
        flag = "--context" if access.context else "current-context"
        raise ConfigError(f"{flag} {quoted(name)} is not in kubeconfig {names}, which has {', '.join(known) or 'none'}")
    chosen, origin = context
    if (cluster := first("cluster", chosen.cluster)) is None:
        raise origin.error(f"its cluster {quoted(chosen.cluster)} is not among the clusters")
    if (user := first("user", chosen.user)) is None and chosen.user and cluster[0].server.startswith("https:"):
        raise origin.error(f"its user {quoted(chosen.user)} is not among the users")
    login, login_origin = user or (User(), origin)
    target = Target(cluster[0], cluster[1], login, login_origin, chosen.cluster)
    if target.cluster.certificate_authority and target.cluster.certificate_authority_data:
        raise target.cluster_origin.error("it has both certificate-authority and certificate-authority-data")
    if problem := next(_user_problems(target.user), None):
        raise target.user_origin.error(problem)
    return target


def _user_problems(user: User) -> Iterator[str]:
    """kubectl refuses these even where it would not have used the field."""
    if user.token and (user.username or user.password):
        yield "it has both a token and a username or password"
    if (user.client_certificate and user.client_certificate_data) or (user.client_key and user.client_key_data):
        yield "it has client-certificate or client-key both as a file and as data"
    if (user.client_certificate or user.client_certificate_data) and not (user.client_key or user.client_key_data):
        yield "client-certificate needs client-key or client-key-data"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        yield "as-uid, as-groups and as-user-extra need `as`"
    if plugin := user.exec:
        if user.auth_provider:
            yield "it has both exec and auth-provider"
        if not plugin.command or plugin.api_version not in _EXEC_VERSIONS:
            yield f"exec needs a command, and the apiVersion {' or '.join(_EXEC_VERSIONS)}"
        modes = ("Never", "IfAvailable", "Always", *([""] if plugin.api_version.endswith("beta1") else []))
        if plugin.interactive_mode not in modes:
            yield "exec.interactiveMode must be Never, IfAvailable or Always"


def _files(access: KubeAccess) -> Iterator[tuple[Path, _File]]:
    paths = access.files
    # kubectl passes over a missing file in its list.
    present = list(filter(os.path.exists, dict.fromkeys(paths)))
    if not present:
        names = os.pathsep.join(map(str, paths))
        raise ConfigError(f"cannot use kubeconfig {names}: there is no such file", "name one with --kubeconfig")
    for path in present:
        try:
            file = shapes.convert(goyaml.read(path, "kubeconfig") or {}, _File)
        except ValueError as error:
            raise ConfigError(f"kubeconfig {path}: {error}") from None
        for kind in ("clusters", "contexts", "users"):
            names_seen = [entry.name for entry in getattr(file, kind)]
            if len(set(names_seen)) < len(names_seen):
                raise ConfigError(f"kubeconfig {path}: two of its {kind} have the same name")
        yield path, file
