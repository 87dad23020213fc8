"""Reads the apiserver's settings from its static pod, as kubeadm and RKE2 write it."""

import contextlib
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


class _Container(msgspec.Struct, rename="camel"):
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    volume_mounts: list[_VolumeMount] = []


class _HostPath(msgspec.Struct):
    path: str
    type: str = ""


class _Volume(msgspec.Struct, rename="camel"):
    name: str
    host_path: _HostPath | None = None


class _Spec(msgspec.Struct):
    containers: list[_Container]
    volumes: list[_Volume] = []


class _Pod(msgspec.Struct):
    spec: _Spec


def read_manifest(path: Path, kubeconfig: Path) -> ApiserverSettings:
    data = files.read_bytes(path, "the apiserver's manifest", ConfigError, goyaml.MAX_BYTES)
    return replace(parse_manifest(data, path), kubeconfig=kubeconfig)


def parse_manifest(data: bytes, path: Path) -> ApiserverSettings:
    try:
        spec = shapes.convert(goyaml.lenient(data, path), _Pod).spec
        commands = [(container, parse_flags(_words(container))) for container in spec.containers]
    except ValueError as error:
        raise ConfigError(f"{path} is not a Pod's manifest: {error}") from None
    hosts = {volume.name: volume.host_path for volume in spec.volumes if volume.host_path}
    for container, flags in commands:
        if "etcd-servers" in flags:
            mounts = tuple(
                Mount(Path(each.mount_path), Path(host.path, each.sub_path), each.name, each.read_only, host.type)
                for each in container.volume_mounts
                if (host := hosts.get(each.name))
            )
            return ApiserverSettings(str(path), flags, mounts, files=(path,))
    raise ConfigError(f"{path} is not kube-apiserver's manifest: no container in it has --etcd-servers")


def _words(container: _Container) -> list[str]:
    variables = {variable.name: variable.value for variable in container.env}
    words = [
        re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1]) or found[0], word)
        for word in (*container.command, *container.args)
    ]
    # The command may be a shell's, with the apiserver's in one word after -c.
    return shlex.split(words[2].replace("\\\n", " ")) if words[1:2] == ["-c"] and len(words) > 2 else words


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
