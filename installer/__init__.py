"""Builds the .deb and the .rpm: `make package`."""

import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PREFIX = Path("/usr/lib/kmsplugin")


def run(*command: object, **variables: str) -> str:
    settings = [f"{name}={value}" for name, value in variables.items()]
    return subprocess.run(["env", *settings, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout
