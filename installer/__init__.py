"""Builds the .deb and the .rpm: `make package`."""

import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PREFIX = Path("/usr/lib/kmsplugin")

# As Linux names them, and as Debian does.
PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64"}


def run(*command: object, **variables: str) -> str:
    settings = [f"{name}={value}" for name, value in variables.items()]
    return subprocess.run(
        ["env", *settings, *map(str, command)], check=True, stdout=subprocess.PIPE, encoding="utf-8"
    ).stdout
