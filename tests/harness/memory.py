"""A node's own /run/kmsplugin-rotation: a folder on a tmpfs, which outlasts each of its commands."""

import shutil
import tempfile
import weakref
from pathlib import Path


class MemoryFolder:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="kms", dir="/dev/shm"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    @property
    def mount(self):
        """Shell commands for a mount namespace whose /run is its own."""
        return f"mkdir /run/kmsplugin-rotation && mount --bind {self.path} /run/kmsplugin-rotation"

    def files(self):
        return list(self.path.iterdir())

    def clear(self):
        """As a reboot does."""
        for path in self.files():
            path.unlink()
