"""The keys that an operator gives to `migrate`, for objects that no backend can decrypt."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.daemon import files
from kmsplugin.daemon.backends.local.keyring import Keyring
from kmsplugin.daemon.backends.local.sealed import open_keyring
from kmsplugin.daemon.backends.local.tpm import Tpm
from kmsplugin.daemon.config.schema import Config, LocalConfig
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.tool.checks.facts import DaemonKeys
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.keys.recovery import read_keys


@dataclass(frozen=True)
class LentKeys:
    """Keys for the daemon's memory. They go over its socket, so its user need not be able to read their files."""

    keyrings: Sequence[Keyring] = ()
    recovery_keys: Sequence[PrivateKey] = ()

    @classmethod
    def read(cls, keyrings: Sequence[Path], recovery_files: Sequence[Path], config: Config) -> "LentKeys":
        """A recovery key also opens a keyring that another TPM has sealed."""
        keys = read_keys(recovery_files)
        tpm = Tpm(next((each.tpm for each in config.backend if isinstance(each, LocalConfig)), None))
        return cls([open_keyring(files.read_bytes(path, "keyring"), path, tpm, keys).ring for path in keyrings], keys)

    @property
    def ids(self) -> frozenset[str]:
        recovery = (f"recovery:{key.public.fingerprint}" for key in self.recovery_keys)
        return frozenset([*recovery, *(kek.id for ring in self.keyrings for kek in ring.keks)])

    def needed_for(self, groups: Sequence[ObjectGroup], listed: DaemonKeys, working: DaemonKeys) -> "LentKeys":
        """Only the keys that some object needs. Raises if keys were given, and are of no use to the objects in need.

        `listed` are the keys that the config's backends list, and `working` are those that they can use.
        """
        closed = [
            group
            for group in groups
            if keyid.parse(group.protection.key_id) and not working.opens(group.protection.key_id)
        ]
        wanted = {parsed.kek for group in closed if (parsed := keyid.parse(group.protection.key_id))} - listed.holds
        entries = {entry.kek.id: entry for ring in self.keyrings for entry in ring.entries if entry.kek.id in wanted}
        sealed_to = {group.protection.sealed_to for group in closed}
        lent = LentKeys(
            # One keyring for each key, since keys from different files may have the same version.
            [Keyring((entry,), None) for entry in entries.values()],
            [key for key in self.recovery_keys if key.public.fingerprint in sealed_to],
        )
        if closed and self.ids and self.ids.isdisjoint(lent.ids | working.holds):
            if not self.ids.isdisjoint(listed.holds):
                raise KmsError(
                    "those keys are the config's own, and their keyring is failing",
                    "`kmsplugin doctor` says how to put it back",
                )
            protection = closed[0].protection
            recovery = f"the recovery key {protection.sealed_to}" if protection.sealed_to else "no recovery key"
            raise KmsError(
                f"the keys that you gave open nothing that needs them, such as {describe(closed[0])} "
                f"under {protection.key_id} and {recovery}. Nothing was changed"
            )
        return lent
