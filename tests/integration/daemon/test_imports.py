"""`serve` loads kmsplugin/daemon, and nothing of the tool."""

import sys

from tests.harness.plugin import cli
from tests.harness.processes import ROOT, free_port, run

REPORT = "import atexit, sys; atexit.register(lambda: open(sys.argv[3] + '.modules', 'w').write(' '.join(sys.modules)))"
NEVER = {"tqdm", "yaml", "pkcs11", "shamir_mnemonic", "nacl"}


def loaded_by(plugin, *flags):
    plugin.start(*flags, command=(sys.executable, "-c", f"{REPORT}; from kmsplugin.__main__ import main; main()"))
    plugin.decrypt(plugin.encrypt())
    plugin.hang_up()
    assert plugin.stop() == 0
    return set(plugin.config.with_suffix(".toml.modules").read_text().split())


def ours(modules):
    return {name for name in modules if name.startswith("kmsplugin.")} - {"kmsplugin.__main__"}


def test_with_a_keyring_it_loads_no_other_backend(plugin):
    loaded = loaded_by(plugin, "--init")
    assert all(name.startswith("kmsplugin.daemon") for name in ours(loaded))
    assert loaded.isdisjoint(
        NEVER
        | {
            "hvac",
            "urllib3",
            "prometheus_client",
            "kmsplugin.daemon.backends.vault",
            "kmsplugin.daemon.backends.pkcs11.backend",
        }
    )


def test_with_every_backend_it_and_its_worker_load_exactly_the_daemons_folder(plugin, transit, softhsm, folder):
    softhsm.make_aes("kek")
    cli("recovery-key", folder / "key.pem")
    plugin.run("key", "init")
    backends = transit.backend(), softhsm.backend(), plugin.local, {"type": "recovery", "key_file": folder / "key.pem"}
    loaded = loaded_by(plugin.configure(*backends, metrics_address=f"127.0.0.1:{free_port()}"))
    assert loaded.isdisjoint(NEVER) and "hvac" in loaded
    worker = run(sys.executable, "-c", "import sys, kmsplugin.daemon.backends.pkcs11.worker; print(*sys.modules)")
    files = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "kmsplugin/daemon").rglob("*.py"))
    assert ours(loaded | set(worker.split())) == {".".join(file.parts).removesuffix(".__init__") for file in files}
