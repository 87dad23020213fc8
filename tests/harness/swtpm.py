"""A software TPM on a unix socket, with no resource manager."""

from tests.harness.processes import Process, run, tool


class Swtpm:
    def __init__(self, folder):
        self.folder, self.socket, self.state = folder, folder / "tpm", folder / "state"
        self.state.mkdir(parents=True)
        self.tcti = f"swtpm:path={self.socket}"
        self.env = {"TPM2TOOLS_TCTI": self.tcti}
        self.start()

    def start(self):
        control = self.socket.with_suffix(".ctrl")
        for stale in (self.socket, control):
            stale.unlink(missing_ok=True)
        self.process = Process(
            [
                *(tool("swtpm"), "socket", "--tpm2", "--tpmstate", f"dir={self.state}"),
                *("--server", f"type=unixio,path={self.socket}", "--ctrl", f"type=unixio,path={control}"),
                *("--flags", "not-need-init,startup-clear", "--log", f"file={self.folder / 'bus.log'},level=5"),
            ],
            self.folder / "swtpm.log",
        )
        self.process.wait_until(lambda: self.socket.exists() and control.exists(), "swtpm listened")

    def cut_power(self):
        self.process.kill()
        self.start()

    def tool(self, name, *arguments):
        return run(tool(f"tpm2_{name}"), *arguments, env=self.env)

    def bus(self):
        """Every byte that has crossed to or from it."""
        lines = (self.folder / "bus.log").read_text().splitlines()
        return bytes.fromhex("".join(line for line in lines if set(line) <= set("0123456789ABCDEF ")))
