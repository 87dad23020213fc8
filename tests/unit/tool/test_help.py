"""The help is complete, and names only commands and flags that exist."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from kmsplugin.tool.main import root


def commands(group=root, path=()):
    yield path, group
    for name in group.list_commands(None) if isinstance(group, click.Group) else ():
        yield from commands(group.get_command(None, name), (*path, name))


def check_flags(line):
    """Fails unless the command exists and knows each flag."""
    words, command = shlex.split(line.partition(" | ")[0], comments=True)[1:], root
    while isinstance(command, click.Group) and not words[0].startswith("-"):
        command = command.get_command(None, words.pop(0))
    known = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
    assert {word.partition("=")[0] for word in words if word.startswith("-")} <= known, line


@pytest.mark.parametrize(
    ("path", "command"), list(commands()), ids=lambda each: " ".join(each) if type(each) is tuple else ""
)
def test_every_help_has_an_example_that_parses(path, command):
    line = command.get_help(click.Context(command)).partition("Example:\n")[2].strip()
    assert line.startswith(" ".join(("kmsplugin", *path)))
    check_flags(line)


def help_of(*path):
    return CliRunner().invoke(root, [*path, "--help"]).output


def test_commands_are_grouped_and_no_summary_is_cut_off():
    groups = re.findall(r"^(\w.*):\n(?=  [a-z])", help_of().partition("Example:")[0], re.M)
    assert groups == [
        "Run",
        "Turn on, change, turn off",
        "Is it safe? Why is it broken?",
        "Keys and backups",
        "Single steps, for scripts",
    ]
    for path, command in commands():
        if path and path[0] != "package":
            summary = " ".join(command.help.partition("\n\n")[0].split())
            assert summary.endswith(".") and summary in " ".join(help_of(*path[:-1]).split()), path


def test_a_long_list_of_flags_begins_with_the_commands_own_and_shows_defaults():
    own, _, rest = " ".join(help_of("reencrypt").split()).partition("Finding etcd")
    assert "--all" in own and "[default: 16" in own and "--cacert" not in own and "--cacert" in rest


@pytest.mark.parametrize(
    ("path", "command"),
    [each for each in commands() if not isinstance(each[1], click.Group) and each[0][0] != "package"],
    ids=lambda each: " ".join(each) if type(each) is tuple else "",
)
def test_no_repeated_flag_is_dropped_in_silence(path, command):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            with pytest.raises(click.UsageError, match=f"{option.opts[0]} was given 2 times"):
                command.make_context("", [option.opts[0], "1", option.opts[-1], "2"])
