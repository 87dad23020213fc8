"""Seals a short secret to this machine's TPM, and unseals it, with tpm2-tools."""

import contextlib
import os
import random
import re
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kmsplugin.daemon.errors import Unavailable, quoted
from kmsplugin.daemon.linux import memory_file

T = TypeVar("T")

TIMEOUT = 15.0
_DEFAULT = "/dev/tpmrm0"
# Without `noda`, each power cut counts as a failed guess at a password, and a few of them lock the TPM.
_SEALED = "fixedtpm|fixedparent|userwithauth|noda"
_PARENT = f"{_SEALED}|sensitivedataorigin|restricted|decrypt"
_OWNER_PASSWORD = "has an owner password, and kmsplugin has none; remove it with `tpm2_changeauth -c owner -p PASSWORD`"
_RECOVER = "`kmsplugin key seal --recovery-key FILE` seals it to this TPM"
_CAUSES = {
    0x903: "has no room for another session; free those that killed programs left with `tpm2_flushcontext -l`",
    0x9A2: _OWNER_PASSWORD,
    0x98E: _OWNER_PASSWORD,
    0x921: "is locked after failed guesses; wait, or run `tpm2_dictionarylockout --clear-lockout`",
    0x185: "has its owner (storage) hierarchy turned off; turn it on in the firmware's settings",
    0x1DF: f"rejects the sealed key as damaged; {_RECOVER}",
}


@dataclass(frozen=True)
class SealedSecret:
    """Of no use but to the TPM that made it. `parent` is the name of that TPM's primary key."""

    parent: bytes
    public: bytes
    private: bytes


class _Unexplained(Unavailable):
    """A tool failed for none of the known reasons."""


class Tpm:
    """One TPM. Nothing is stored in it: its primary key is derived anew for each use."""

    def __init__(self, setting: str | None) -> None:
        self.name = setting or os.environ.get("TPM2TOOLS_TCTI") or _DEFAULT
        self.tcti = f"device:{self.name}" if self.name.startswith("/") else self.name
        self._device = Path(self.tcti.removeprefix("device:")) if self.tcti.startswith("device:/") else None
        # A resource manager keeps its users apart, and clears up after each.
        self.managed = self.tcti.startswith(("device:/dev/tpmrm", "tabrmd"))

    def present(self) -> bool:
        if self._device is not None:
            return self._device.exists()
        try:
            _ToolRun(self, time.monotonic() + 3).run("getrandom", "1")
        except Unavailable:
            return False
        return True

    def seal(self, secret: bytes) -> SealedSecret:
        def steps(tools: _ToolRun) -> SealedSecret:
            (parent, name), public, private = tools.primary(), tools.file(), tools.file()
            with tools.salted_session(parent) as session:
                where = ("-C", parent, "-S", session, "-u", public, "-r", private)
                tools.run("create", *where, "-a", _SEALED, "-i", "-", given=secret)
            return SealedSecret(name, tools.read(public), tools.read(private))

        return self._use(steps)

    def unseal(self, sealed: SealedSecret) -> bytes:
        def steps(tools: _ToolRun) -> bytes:
            (parent, name), loaded = tools.primary(), tools.file()
            # This also keeps a device on the bus from offering a key of its own to salt the session with.
            if name != sealed.parent:
                raise self.failure(f"is not the one that sealed it, or has been cleared since; {_RECOVER}")
            tools.run(
                "load", "-C", parent, "-u", tools.file(sealed.public), "-r", tools.file(sealed.private), "-c", loaded
            )
            with tools.salted_session(parent) as session:
                return tools.run("unseal", "-c", loaded, "-p", f"session:{session}")

        return self._use(steps)

    def failure(self, cause: str, kind: type[Unavailable] = Unavailable) -> Unavailable:
        cause, _, fix = cause.partition("; ")
        return kind(f"the TPM at {self.name} {cause}", fix or "see docs/tpm.md")

    def _use(self, steps: Callable[["_ToolRun"], T]) -> T:
        self._require_device()
        deadline = time.monotonic() + TIMEOUT
        with contextlib.nullcontext() if self.managed else self._turn():
            for _ in range(0 if self.managed else 3):
                with contextlib.suppress(_Unexplained), _ToolRun(self, deadline) as tools:
                    return steps(tools)
                time.sleep(random.uniform(0.05, 0.5))
            with _ToolRun(self, deadline) as tools:
                return steps(tools)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """With no resource manager, two users at once flush each other's objects. So ours take turns.

        The lock is an abstract socket's name, which needs no file. Anyone can take that, so it is not waited for long.
        """
        name, deadline = f"\0kmsplugin-tpm-{zlib.crc32(os.fsencode(self.tcti))}", time.monotonic() + TIMEOUT / 2
        with socket.socket(socket.AF_UNIX) as lock:
            while not lock.getsockname() and time.monotonic() < deadline:
                try:
                    lock.bind(name)
                except OSError:
                    time.sleep(0.02)
            yield

    def _require_device(self) -> None:
        if self._device is None:
            return
        if not self._device.exists():
            raise self.failure(
                "does not exist; turn it on in the firmware, or name another with the backend's `tpm` setting. "
                "A daemon sees it only if its unit or pod lets it in, and it was there at the start"
            )
        try:
            os.close(os.open(self._device, os.O_RDWR | os.O_NONBLOCK))
        except PermissionError:
            raise self.failure(
                f"may not be opened by user {os.geteuid()}; add that user to the device's group, as in "
                "`usermod -aG tss kmsplugin`, and restart the daemon"
            ) from None
        except OSError as error:
            raise self.failure(f"cannot be opened: {error.strerror}") from None


class _ToolRun(contextlib.ExitStack):
    """Several runs of tpm2-tools under one deadline.

    Their files are in memory, since a session's file holds its key.
    """

    def __init__(self, tpm: Tpm, deadline: float) -> None:
        super().__init__()
        self._tpm, self._deadline = tpm, deadline
        self._files: dict[str, int] = {}

    def file(self, content: bytes = b"") -> str:
        descriptor = memory_file()
        self.callback(os.close, descriptor)
        os.write(descriptor, content)
        self._files[path := f"/proc/self/fd/{descriptor}"] = descriptor
        return path

    def read(self, file: str) -> bytes:
        return os.pread(self._files[file], 1 << 16, 0)

    def primary(self) -> tuple[str, bytes]:
        """The primary key's file, and its name."""
        parent, name = self.file(), self.file()
        self.run("createprimary", "-C", "o", "-g", "sha256", "-G", "ecc256:aes128cfb", "-a", _PARENT, "-c", parent)
        self.run("readpublic", "-c", parent, "-n", name)
        return parent, self.read(name)

    @contextlib.contextmanager
    def salted_session(self, parent: str) -> Iterator[str]:
        """Encrypts the secret on its way over the bus."""
        self.run("startauthsession", "--hmac-session", "-c", parent, "-S", session := self.file())
        try:
            yield session
        finally:
            with contextlib.suppress(Unavailable):  # A TPM has room for only a few.
                self._tool("flushcontext", session)

    def run(self, tool: str, *arguments: str, given: bytes = b"") -> bytes:
        try:
            return self._tool(tool, *arguments, given=given)
        finally:
            if not self._tpm.managed:
                with contextlib.suppress(Unavailable):
                    self._tool("flushcontext", "--transient-object")

    def _tool(self, tool: str, *arguments: str, given: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                [f"tpm2_{tool}", *arguments],
                input=given,
                capture_output=True,
                # No other variable is passed on: TSS2_LOG and its like would have the secret traced.
                env={"PATH": os.environ.get("PATH", os.defpath), "TPM2TOOLS_TCTI": self._tpm.tcti},
                pass_fds=list(self._files.values()),
                timeout=self._deadline - time.monotonic(),
            )
        except FileNotFoundError:
            raise self._tpm.failure(f"needs tpm2_{tool}; install the package tpm2-tools") from None
        except subprocess.TimeoutExpired:
            raise self._tpm.failure(f"gave no answer in {TIMEOUT:g}s; see `dmesg`, and reboot if it stays so") from None
        except OSError as error:
            raise self._tpm.failure(f"needs tpm2_{tool}, which cannot be run: {error.strerror}") from None
        if done.returncode == 0:
            return done.stdout
        said = done.stderr.decode(errors="replace")
        for code in re.findall(r"\(0x([0-9A-Fa-f]+)\)", said):
            if cause := _CAUSES.get(int(code, 16)):
                raise self._tpm.failure(cause)
        if "Could not load tcti" in said:
            raise self._tpm.failure("cannot be reached; start it, or correct the `tpm` setting or TPM2TOOLS_TCTI")
        first = next((line for line in said.splitlines() if line.startswith("ERROR: ")), said)
        raise self._tpm.failure(f"failed in tpm2_{tool}: {quoted(first)}", _Unexplained)
