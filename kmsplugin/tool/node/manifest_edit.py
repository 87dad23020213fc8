"""Changes flags and mounts in a static pod's text, and leaves every other byte as it is.

New entries go where kubeadm would sort them, so that `kubeadm upgrade diff` finds no difference.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from kmsplugin.daemon import atomic
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool import goyaml
from kmsplugin.tool.node.flags import FlagChanges
from kmsplugin.tool.node.manifest import parse_manifest


def edited(data: bytes, path: Path, change: FlagChanges) -> bytes | None:
    """None if it is not laid out as kubeadm writes it, as with JSON, or a wrapper before the program."""
    try:
        pod = _Text(data, path)
        containers = pod.document["spec"]["containers"]
        at, words = next(
            (at, field)
            for at, container in enumerate(containers)
            for field in ("command", "args")
            if any(str(word).startswith("--etcd-servers") for word in container.get(field) or ())
        )
        program = (containers[at].get("command") or ["kube-apiserver"])[0]
        if Path(program).name != "kube-apiserver":
            return None
        flags, mounts = (("spec", "containers", at, field) for field in (words, "volumeMounts"))
        volumes = ("spec", "volumes")
        for name, value in change.flags.items():
            pod.remove(flags, _flag_name, name)
            if value is not None:
                pod.insert(flags, _flag_name, f"--{name}={value}")
        for name in change.unmounts:
            pod.remove(mounts, _name, name)
            pod.remove(volumes, _name, name)
        for mount in change.mounts:
            read_only = {"readOnly": True} if mount.read_only else {}
            pod.insert(mounts, _name, {"mountPath": str(mount.inside), "name": mount.name, **read_only})
            pod.insert(volumes, _name, {"hostPath": {"path": str(mount.host), "type": mount.kind}, "name": mount.name})
        result = "".join(pod.lines).encode()
        chosen = {
            name: value
            for name, value in {**parse_manifest(data, path).flags, **change.flags}.items()
            if value is not None
        }
        names = [each["name"] for each in pod.document["spec"].get("volumes") or ()]
        sound = goyaml.load(result, path, strict=False) == pod.document and len(set(names)) == len(names)
        return result if sound and parse_manifest(result, path).flags == chosen else None
    except (LookupError, StopIteration, TypeError, ValueError, yaml.YAMLError, ConfigError):
        return None


def _flag_name(word: Any) -> str:
    return word[2:].partition("=")[0] if str(word).startswith("--") else ""


def _name(entry: Any) -> str:
    return str(entry["name"])


class _Text:
    """A YAML file's lines, and what they are meant to say. Each change is made to both, so they can be compared."""

    def __init__(self, data: bytes, path: Path) -> None:
        self.document = goyaml.load(data, path, strict=False)
        self.lines = data.decode().splitlines(keepends=True)

    def insert(self, place: tuple[str | int, ...], key: Callable[[Any], str], entry: Any) -> None:
        entries, nodes = self._list(place)
        at = next((at for at, other in enumerate(entries) if key(other) > key(entry)), len(entries))
        model = self.lines[nodes[0].start_mark.line]
        margin, ending = model.partition("-")[0], model[len(model.rstrip("\r\n")) :]
        text = yaml.safe_dump([entry], width=1 << 20)  # It quotes flags and paths only where kubeadm does.
        line = _end(nodes[at - 1]) if at else nodes[0].start_mark.line
        self.lines[line:line] = [margin + each + ending for each in text.splitlines()]
        entries.insert(at, entry)

    def remove(self, place: tuple[str | int, ...], key: Callable[[Any], str], name: str) -> None:
        entries, nodes = self._list(place)
        for at in reversed([at for at, entry in enumerate(entries) if key(entry) == name]):
            del self.lines[nodes[at].start_mark.line : _end(nodes[at])], entries[at]

    def _list(self, place: tuple[str | int, ...]) -> tuple[list[Any], list[yaml.Node]]:
        value, node = self.document, next(yaml.compose_all("".join(self.lines), yaml.SafeLoader))
        for step in place:
            value = value[step]
            node = node.value[step] if isinstance(step, int) else {k.value: v for k, v in node.value}[step]
        if not isinstance(node, yaml.SequenceNode) or node.flow_style:
            raise ValueError
        return value, node.value


def _end(node: yaml.Node) -> int:
    """The line after a node's last value. A block's own end lies past the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.line) + (node.end_mark.column > 0)


class PendingManifest:
    """A manifest that has been replaced, and whose apiserver has not been seen ready yet."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest.resolve()
        # The kubelet would run a copy in the manifests folder as a second apiserver.
        folder = manifest.absolute().parent.parent / "kmsplugin"
        self.copy, self._marker = folder / f"{manifest.name}.before", folder / f"{manifest.name}.trial"

    @property
    def began(self) -> float | None:
        """When it was replaced. None unless the manifest is still the pending one."""
        with contextlib.suppress(FileNotFoundError):
            if self._marker.read_bytes() == self.manifest.read_bytes():
                return self.manifest.stat().st_mtime
        return None

    def begin(self, data: bytes) -> None:
        atomic.write_file(self.copy, self.manifest.read_bytes())
        atomic.write_file(self._marker, data)
        atomic.replace_file(self.manifest, data, like=self.manifest)

    def accept(self) -> None:
        self._marker.unlink()

    def undo(self) -> None:
        atomic.replace_file(self.manifest, self.copy.read_bytes(), like=self.manifest)
        self._marker.unlink()
