"""A file past a stated limit is refused by name, before it can cost much."""

import resource
import subprocess

import pytest

from tests.harness.plugin import COMMAND

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 10))
CHAIN = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 600))
YAML = {
    "aliases": (ALIASES, "past 200,000 values"),
    "merges": (MERGES, "past 200,000 values|repeats a field"),
    "a long text, repeated": (f"a: &a {'x' * 1_000_000}\nb: [{'*a, ' * 9999}]", "past 200,000 values"),
    "nesting": ("a: " + "[" * 1_000_000, "nested more than 50|maximum nesting depth"),
    "nesting by aliases": (CHAIN, "nested more than 50"),
    "nested JSON": ('{"a":' * 500_000, "nested more than 50"),
    "an alias in itself": ("a: &a [*a]", "alias with no anchor"),
    "size": ("#" * (5 << 20), "over 4,096 KiB"),
    "a long number": ("apiVersion: " + "1" * 100_000, "apiVersion"),
}
TOML = {
    "a dotted key": ("a." * 30_000 + "a = 1", "more than 200 dots"),
    "nesting": ("a = " + "[" * 100_000, "nested far too deeply"),
    "a long number": ("a = " + "1" * 100_000, "thousands of digits"),
    "size": ("#\n" * 100_000, "over 128 KiB"),
}


def refusal(*arguments, **options):
    """The kernel stops a command that takes more than a few seconds of CPU, or a few hundred MB."""

    def confine():
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))

    done = subprocess.run([COMMAND, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=confine, **options)
    assert done.returncode in (1, 2) and len(done.stderr.splitlines()) == 1 and "bug" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize(("text", "cause"), YAML.values(), ids=YAML)
def test_yaml(plugin, folder, text, cause):
    (folder / "file").write_text(text)
    for flags in (("--from",), ("--crd-selector", "a", "--kubeconfig")):
        message = refusal("encryption-config", "--config", plugin.config, *flags, folder / "file")
        assert any(each in message for each in cause.split("|")), message


@pytest.mark.parametrize(("text", "cause"), TOML.values(), ids=TOML)
def test_toml(folder, text, cause):
    (folder / "file").write_text(text)
    assert cause in refusal("status", "--config", folder / "file")


def test_a_keyring(plugin):
    plugin.keyring.write_text("[" * 1_000_000)
    assert "nested far too deeply" in refusal("key", "list", "--config", plugin.config)


@pytest.mark.parametrize("command", [("encryption-config",), ("doctor", "--json"), ("status", "--help")])
def test_a_full_disk_is_named(plugin, command):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert "No space left on device" in refusal(*command, "--config", plugin.config, stdout=full)
