"""What all commands have in common."""

import json
import re
import shlex
import subprocess
import sys

import click
import pytest

from kmsplugin.cli.root import root
from tests.harness.processes import ROOT


def commands(group=root, path=()):
    yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


def check_flags(line):
    """Fails unless the command exists and knows each flag."""
    words, command = shlex.split(line, comments=True)[1:], root
    while isinstance(command, click.Group) and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    known = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
    assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known, line


@pytest.mark.parametrize(
    ("path", "command"), list(commands()), ids=lambda each: " ".join(each) if type(each) is tuple else ""
)
def test_every_help_has_an_example_that_parses(path, command):
    line = command.get_help(click.Context(command)).partition("Example:\n")[2].strip()
    assert line.startswith(" ".join(("kmsplugin", *path)))
    check_flags(line)


def test_every_command_in_the_docs_parses_and_every_link_leads_somewhere():
    lines = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text()
        scripts = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.S)).replace("\\\n", " ")
        lines += re.findall(r"^ *(?:\$ )?(kmsplugin [a-z][^|>\n]*)", scripts, re.M)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
    assert len(lines) > 20
    for line in lines:
        check_flags(line)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("status",), 1),
        (("key", "rotate"), 1),
        (("key", "activate", "zero"), 2),
        (("key", "rotate", "--token-file", "token"), 2),
        (("key", "retire", "1"), 2),
        (("verify",), 2),
        (("verify", "--etcd", "ftp://x"), 2),
        (("reencrypt", "--namespace", "a,b"), 2),
        (("rotate-keys", "--wait", "5"), 2),
    ],
)
def test_an_error_is_a_line_or_two_and_has_one_json_shape(plugin, arguments, code):
    done = plugin.run(*arguments, "--json", code=code)
    assert done.stderr.startswith("kmsplugin: ") and len(done.stderr.splitlines()) <= 2
    assert json.loads(done.stdout) == {"ok": False, "error": done.stderr.removeprefix("kmsplugin: ").strip()}


def imported_by_daemon(plugin):
    report = (
        "import atexit, sys; atexit.register(lambda: open(sys.argv[-1] + '.modules', 'w').write(' '.join(sys.modules)))"
    )
    plugin.start(command=(sys.executable, "-c", f"{report}; from kmsplugin.cli import main; main()"))
    plugin.decrypt(plugin.encrypt())
    assert plugin.stop() == 0
    return {name.partition(".")[0] for name in plugin.config.with_suffix(".toml.modules").read_text().split()}


def test_the_daemon_imports_no_kubernetes_client_and_only_what_its_config_needs(plugin, transit, softhsm):
    plugin.run("key", "init")
    never = {"urllib3", "tqdm", "yaml", "pkcs11", "requests"}
    assert imported_by_daemon(plugin).isdisjoint(never | {"prometheus_client"})
    softhsm.make_aes("kek")
    imported = imported_by_daemon(plugin.configure(transit.backend(), softhsm.backend(), plugin.local))
    assert "ssl" in imported and imported.isdisjoint(never)


def test_no_process_of_ours_can_be_dumped():
    ask = "import ctypes; from kmsplugin.process import *; forbid_core_dumps(); print(ctypes.CDLL(None).prctl(3))"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == "0\n"
