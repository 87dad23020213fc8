"""Real PKCS#11 tokens: SoftHSM, SoftHSM behind a p11-kit server, and tpm2-pkcs11 on swtpm."""

import sys
from pathlib import Path

from tests.harness.plugin import save_secret
from tests.harness.processes import CONDA, Process, library, missing, run, tool
from tests.harness.swtpm import Swtpm

PIN = "pin-271828"


class Token:
    label = "k8s"

    def __init__(self, folder, module, env):
        self.folder, self.module, self.env = folder, module, env
        self.pin_file = save_secret(folder / "pin", PIN)

    def backend(self, **settings):
        own = {"type": "pkcs11", "module": self.module, "token": self.label, "key": "kek", "pin_file": self.pin_file}
        return own | {"environment": self.env} | settings

    def vendor_tool(self, *arguments):
        login = ("--token-label", self.label, "--login", "--pin", PIN)
        return run(tool("pkcs11-tool"), "--module", self.module, *login, *arguments, env=self.env)

    def make_aes(self, label, *flags):
        self.vendor_tool("--keygen", "--key-type", "aes:32", "--label", label, *(flags or ("--private", "--sensitive")))

    def make_other_keys(self, count, pause=0):
        """`other-0` and so on, in one process and under one login."""
        script = (
            "import pkcs11, sys, time\n"
            "session = pkcs11.lib(sys.argv[1]).get_token(token_label=sys.argv[2]).open(rw=True, user_pin=sys.argv[3])\n"
            f"for n in range({count}):\n"
            "    session.generate_key(pkcs11.KeyType.AES, 256, label=f'other-{n}', store=True)\n"
            f"    time.sleep({pause})"
        )
        run(sys.executable, "-c", script, self.module, self.label, PIN, env=self.env)

    def import_aes(self, label, key, *flags):
        (self.folder / "key.bin").write_bytes(key)
        written = ("--write-object", self.folder / "key.bin", "--type", "secrkey", "--key-type", "aes:32")
        self.vendor_tool(*written, "--label", label, "--private", "--sensitive", "--usage-decrypt", *flags)

    def import_rsa(self, label, der):
        (self.folder / "key.der").write_bytes(der)
        written = ("--write-object", self.folder / "key.der", "--type", "privkey")
        self.vendor_tool(*written, "--label", label, "--usage-decrypt")

    def delete(self, label):
        self.vendor_tool("--delete-object", "--type", "secrkey", "--label", label)


class SoftHsm(Token):
    def __init__(self, folder):
        (folder / "tokens").mkdir(parents=True)
        config = folder / "softhsm2.conf"
        config.write_text(f"directories.tokendir = {folder / 'tokens'}\nlog.level = ERROR\n")
        super().__init__(folder, library("softhsm/libsofthsm2.so"), {"SOFTHSM2_CONF": str(config)})
        made = ("--init-token", "--free", "--label", self.label, "--pin", PIN, "--so-pin", "so-314159")
        run(tool("softhsm2-util"), *made, env=self.env)


class Nss(Token):
    label = "NSS Certificate DB"

    def __init__(self, folder):
        folder.mkdir()
        super().__init__(folder, library("libsoftokn3.so"), {})
        run(tool("certutil"), "-N", "-d", f"sql:{folder}", "-f", self.pin_file)

    def backend(self, **settings):
        return super().backend(**{"init_args": f"configdir='sql:{self.folder}'"} | settings)


class Shim:
    """SoftHSM behind shim.c, which stages what only hardware does."""

    def __init__(self, hsm, module):
        self.hsm, self.module = hsm, module
        self.folder = hsm.folder / "shim"
        self.folder.mkdir()

    @staticmethod
    def build(folder):
        run(tool("gcc"), "-shared", "-fPIC", "-o", folder / "shim.so", Path(__file__).with_name("shim.c"), "-ldl")
        return folder / "shim.so"

    def backend(self, **settings):
        env = self.hsm.env | {"SHIM_MODULE": self.hsm.module, "SHIM_FOLDER": str(self.folder)}
        return self.hsm.backend(module=self.module, environment=env, **settings)

    def stage(self, behaviour, on=True):
        (self.folder / behaviour).touch() if on else (self.folder / behaviour).unlink()

    def logins(self):
        return (self.folder / "logins").stat().st_size if (self.folder / "logins").exists() else 0


class Remote:
    """SoftHSM as a network HSM, which can be stopped and killed."""

    def __init__(self, hsm):
        self.hsm, self.socket = hsm, hsm.folder / "p11.sock"
        self.module = CONDA / "lib/pkcs11/p11-kit-client.so"
        if not self.module.exists():
            missing("p11-kit 0.26 from conda-forge")
        self.start()

    def start(self):
        self.socket.unlink(missing_ok=True)
        serve = ["server", "-f", "--provider", self.hsm.module, "-n", self.socket, f"pkcs11:token={self.hsm.label}"]
        self.process = Process([CONDA / "bin/p11-kit", *serve], self.hsm.folder / "p11.log", self.hsm.env)
        self.process.wait_until(self.socket.exists, "p11-kit listened")

    def backend(self, **settings):
        env = {"P11_KIT_SERVER_ADDRESS": f"unix:path={self.socket}"}
        return self.hsm.backend(module=self.module, environment=env, **settings)


class Tpm(Token):
    def __init__(self, folder):
        chip = Swtpm(folder)
        (folder / "store").mkdir()
        env = chip.env | {
            "TPM2_PKCS11_TCTI": chip.tcti,
            "TPM2_PKCS11_STORE": str(folder / "store"),
            "TPM2_PKCS11_BACKEND": "esysdb",
        }
        super().__init__(folder, library("libtpm2_pkcs11.so.1"), env)
        self.process, ptool, flush = chip.process, tool("tpm2_ptool"), tool("tpm2_flushcontext")
        run(ptool, "init", "--path", folder / "store", env=env)
        run(flush, "-t", env=env)
        base = (tool("pkcs11-tool"), "--module", self.module, "--so-pin", "so-314159")
        run(*base, "--slot-index", "0", "--init-token", "--label", self.label, env=env)
        run(*base, "--token-label", self.label, "--init-pin", "--login", "--pin", PIN, env=env)
