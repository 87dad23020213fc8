"""Works out the apiserver's settings from k3s's files, since k3s runs it inside its own process."""

from pathlib import Path
from typing import Any

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool import goyaml
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings, parse_flags

CONFIG = Path("/etc/rancher/k3s/config.yaml")
_DATA = "/var/lib/rancher/k3s"


def read_k3s(config: Path = CONFIG) -> ApiserverSettings | None:
    """None unless this node is a k3s server."""
    files = [path for path in (config, *sorted(config.with_suffix(".yaml.d").glob("*.y*ml"))) if path.exists()]
    options: dict[str, list[str]] = {}
    for path in files:
        for name, value in _mapping(path).items():
            earlier = options.get(name.removesuffix("+"), []) if name.endswith("+") else []
            options[name.removesuffix("+")] = earlier + [str(each) for each in _listed(value)]

    def option(name: str, default: str = "") -> str:
        return (options.get(name) or [default])[-1]

    server = Path(option("data-dir", _DATA), "server")
    if not (server / "tls").is_dir():
        return None
    flags = {"secure-port": option("https-listen-port", "6443"), "etcd-servers": "unix://kine.sock"}
    if option("datastore-endpoint").startswith("http"):
        flags["etcd-servers"] = option("datastore-endpoint")
        flags |= {f"etcd-{kind}file": option(f"datastore-{kind}file") for kind in ("ca", "cert", "key")}
    elif (server / "db/etcd").is_dir():
        flags["etcd-servers"] = "https://127.0.0.1:2379"
        names = {"ca": "server-ca.crt", "cert": "client.crt", "key": "client.key"}
        flags |= {f"etcd-{kind}file": f"tls/etcd/{name}" for kind, name in names.items()}
    if (server / "cred/encryption-config.json").exists():
        flags[ENCRYPTION_FLAG] = "cred/encryption-config.json"
    flags |= parse_flags(f"--{each.lstrip('-')}" for each in options.get("kube-apiserver-arg", ()))
    kubeconfig = Path(option("write-kubeconfig", str(config.with_name("k3s.yaml"))))
    return ApiserverSettings(f"k3s's files in {server}", flags, None, server, tuple(files), kubeconfig, "k3s")


def _mapping(path: Path) -> dict[str, Any]:
    document = goyaml.read(path, "k3s's config") or {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a YAML mapping")
    return document


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
