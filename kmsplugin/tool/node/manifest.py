"""Reads the apiserver's settings from its static pod, as an installer writes it."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from kmsplugin.daemon import files
from kmsplugin.daemon.config import shapes
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool import goyaml
from kmsplugin.tool.node.settings import ApiserverSettings, Mount, parse_flags


class _VolumeMount(msgspec.Struct, rename="camel"):
    name: str
    mount_path: str
    sub_path: str = ""
    read_only: bool = False


class _Variable(msgspec.Struct):
    name: str
    value: str | None = None


class _SecurityContext(msgspec.Struct, rename="camel"):
    run_as_user: int | None = None
    run_as_group: int | None = None
    supplemental_groups: list[int] = []


class _Container(msgspec.Struct, rename="camel"):
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    volume_mounts: list[_VolumeMount] = []
    security_context: _SecurityContext = msgspec.field(default_factory=_SecurityContext)


class _HostPath(msgspec.Struct):
    path: str
    type: str = ""


class _Volume(msgspec.Struct, rename="camel"):
    name: str
    host_path: _HostPath | None = None


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container]
    volumes: list[_Volume] = []
    security_context: _SecurityContext = msgspec.field(default_factory=_SecurityContext)


class _Pod(msgspec.Struct):
    spec: _Spec


def read_manifest(path: Path, kubeconfig: Path, known_by: str = "etcd-servers") -> ApiserverSettings:
    data = files.read_bytes(path, "the manifest", ConfigError, goyaml.MAX_BYTES)
    return replace(parse_manifest(data, path, known_by), kubeconfig=kubeconfig)


def parse_manifest(data: bytes, path: Path, known_by: str = "etcd-servers") -> ApiserverSettings:
    """Reads the container that has the flag `known_by`."""
    try:
        spec = shapes.convert(goyaml.lenient(data, path), _Pod).spec
        commands = [(container, parse_flags(_words(container))) for container in spec.containers]
    except ValueError as error:
        raise ConfigError(f"{path} is not a Pod's manifest: {error}") from None
    hosts = {volume.name: volume.host_path for volume in spec.volumes if volume.host_path}
    for container, flags in commands:
        if known_by in flags:
            mounts = tuple(
                Mount(Path(each.mount_path), Path(host.path, each.sub_path), each.name, each.read_only, host.type)
                for each in container.volume_mounts
                if (host := hosts.get(each.name))
            )
            own, pods = container.security_context, spec.security_context
            user = pods.run_as_user if own.run_as_user is None else own.run_as_user
            group = pods.run_as_group if own.run_as_group is None else own.run_as_group
            wrapped = any(Path(word).name == "go-runner" for word in container.command)
            return ApiserverSettings(
                str(path),
                flags,
                mounts,
                files=(path,),
                maker="kops" if wrapped else "other",
                user=user or 0,
                groups=(group or 0, *pods.supplemental_groups),
            )
    program = "kube-apiserver" if known_by == "etcd-servers" else "etcd"
    raise ConfigError(f"{path} is not {program}'s manifest: no container in it has --{known_by}")


def _words(container: _Container) -> list[str]:
    variables = {variable.name: variable.value for variable in container.env}
    words = [
        re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1]) or found[0], word)
        for word in (*container.command, *container.args)
    ]
    # The command may be a shell's, with the apiserver's in one word after -c, -ec or the like.
    for option, script in itertools.pairwise(words):
        if re.fullmatch("-[a-z]*c[a-z]*", option) and "--etcd-servers" in script:
            lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            return [*lexer, *words[words.index(script) + 1 :]]
    return words


def other_manifests(settings: ApiserverSettings) -> Iterator[Path]:
    """Other apiservers in the same folder. The kubelet runs every file there whose name has no leading dot."""
    own = settings.files[0] if settings.files else None
    if own is None or not own.absolute().parent.name.endswith("manifests") or not os.access(own.parent, os.R_OK):
        return
    for path in sorted(own.parent.iterdir()):
        if path.name != own.name and not path.name.startswith(".") and path.is_file():
            with contextlib.suppress(ConfigError):
                read_manifest(path, path)
                yield path
