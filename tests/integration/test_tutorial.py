"""docs/tutorial.md: its own commands, in one shell against the demo, must print what the page shows."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness.kubeadm import own_network
from tests.harness.processes import ROOT, Process, tool

# What differs from run to run: a key's fingerprint, the demo's folder, a time, and the number of Kubernetes' own
# objects.
VARYING = r"(?<=:)[0-9a-f]{16}|(?<=\+r)[0-9a-f]{8}|(?<=demo\.)\w{4}|\d{4}-\d\d-\d\d [\d:]+Z|\d+(?= in all)"


def as_pattern(shown):
    """`...` stands for any lines, or for the rest of one."""
    lines = re.sub(VARYING, "", shown).splitlines()
    return "".join(r"(.*\n)*" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + r"\n" for line in lines)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows_and_the_demo_cleans_up(folder):
    tool("kube-apiserver")
    page = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", page, re.M)
    with own_network():
        demo = Process([ROOT / "scripts/demo"], folder / "demo.log")
        try:
            demo.wait_until(lambda: "The demo is ready" in demo.log.read_text(), "the demo was ready", seconds=180)
            own = Path((ROOT / ".dev/demo.env").read_text().split()[1])
            script = "".join(f"{{ {command}; }} 2>&1; printf '\\0'\n" for command, _ in steps)
            printed = subprocess.run(["bash", "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
            demo.signal(signal.SIGINT)
            assert demo.popen.wait(30) == 0 and not own.exists()
        finally:
            demo.kill()
    assert len(steps) > 15
    for (command, shown), output in zip(steps, printed.split("\0")[:-1], strict=True):
        assert re.fullmatch(as_pattern(shown), re.sub(VARYING, "", output)), f"{command} printed:\n{output}"
