"""Puts a new manifest before the kubelet, in a way that a later run can still take back."""

import contextlib
from pathlib import Path

from kmsplugin import files


class Trial:
    """A manifest that has been replaced, and whose apiserver has not been seen ready yet."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest.resolve()
        # The kubelet would run a copy in the manifests folder as a second apiserver.
        folder = manifest.absolute().parent.parent / "kmsplugin"
        self.copy, self._marker = folder / f"{manifest.name}.before", folder / f"{manifest.name}.trial"

    @property
    def began(self) -> float | None:
        """None unless the manifest is the one on trial."""
        with contextlib.suppress(FileNotFoundError):
            if self._marker.read_bytes() == self.manifest.read_bytes():
                return self.manifest.stat().st_mtime
        return None

    def begin(self, data: bytes) -> None:
        files.write_private(self.copy, self.manifest.read_bytes())
        files.write_private(self._marker, data)
        files.replace_file(self.manifest, data, like=self.manifest)

    def accept(self) -> None:
        self._marker.unlink()

    def undo(self) -> None:
        files.replace_file(self.manifest, self.copy.read_bytes(), like=self.manifest)
        self._marker.unlink()
