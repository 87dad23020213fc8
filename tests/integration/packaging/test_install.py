"""The package serves when it is installed far from the checkout."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness.plugin import DEK
from tests.harness.processes import ROOT, run, tool


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_it_serves_when_installed(plugin, folder, way):
    source, venv = folder / "source", folder / "venv"
    shutil.copytree(ROOT / "kmsplugin", source / "kmsplugin", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", source)
        (package,) = (folder / "dist").glob("*.whl")
    else:
        git = (tool("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Test")):
            run(*git, *step)
        package = f"kmsplugin @ git+file://localhost{source}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", package)
    shutil.rmtree(source)

    plugin.start("--init", command=[venv / "bin/kmsplugin"], cwd="/")
    assert plugin.decrypt(plugin.encrypt()) == DEK
    backends = "kmsplugin.tool.keys.vault, kmsplugin.daemon.backends.pkcs11.worker, kmsplugin.daemon.server.metrics"
    run(venv / "bin/python", "-c", f"import {backends}", cwd="/")
    assert "rotate-keys" in run(venv / "bin/kmsplugin", "--help", cwd="/")  # This imports every command.
    done = subprocess.run([venv / "bin/kmsplugin", "reencrypt"], capture_output=True, text=True, cwd="/")
    assert done.returncode == 2 and "cannot use kubeconfig" in done.stderr


def test_the_lock_file_pins_what_the_daemon_needs():
    lines = [line.split()[0] for line in (ROOT / "requirements.lock").read_text().splitlines() if line[0].isalpha()]
    pins = dict(line.split("==") for line in lines)
    for needed in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert pins[canonicalize_name(needed.name)] in needed.specifier
