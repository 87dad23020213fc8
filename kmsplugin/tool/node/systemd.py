"""The daemon's systemd unit, as a command sees it."""

import shutil
import subprocess

from kmsplugin.daemon.config.load import DEFAULT_PATH, ConfigSource
from kmsplugin.daemon.errors import KmsError

_NAME = "kmsplugin.service"


def installed() -> bool:
    return (
        shutil.which("systemctl") is not None and _systemctl("show", "--value", "-p", "LoadState").stdout == "loaded\n"
    )


def active() -> bool:
    return _systemctl("is-active").returncode == 0


def enabled() -> bool:
    return _systemctl("is-enabled").returncode == 0


def serves(source: ConfigSource) -> bool:
    """Whether the unit is what runs the daemon that a command with these flags would ask."""
    return source == ConfigSource() and source.path in (None, DEFAULT_PATH) and installed()


def enable() -> None:
    """Now, and at each boot."""
    if (done := _systemctl("enable", "--now")).returncode:
        raise KmsError(f"cannot start {_NAME}: {' '.join(done.stderr.split())}")


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["systemctl", *arguments, _NAME], capture_output=True, encoding="utf-8", errors="replace")
