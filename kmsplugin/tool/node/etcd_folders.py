"""Finds the folders in which this node's etcd, or its kine, keeps data."""

from pathlib import Path

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.node.installers import distribution_of
from kmsplugin.tool.node.manifest import read_manifest
from kmsplugin.tool.node.settings import ApiserverSettings


def etcd_folders(apiserver: ApiserverSettings | None, *, kine: bool) -> list[Path]:
    """The data folder, and then the log's own if it has one."""
    if apiserver and (distribution := distribution_of(apiserver)):
        return [distribution.server / ("db" if kine else "db/etcd")]
    if apiserver and apiserver.files and (manifest := apiserver.files[0].with_name("etcd.yaml")).exists():
        etcd = read_manifest(manifest, Path(), "data-dir")
        if folders := list(filter(None, map(etcd.file_of, ("data-dir", "wal-dir")))):
            return folders
    raise ConfigError("no etcd's manifest was found on this machine", "name its data folder with --data-dir")
