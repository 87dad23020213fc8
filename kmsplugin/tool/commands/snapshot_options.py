"""What the `snapshot` commands share: the flags that give keys, and a progress bar."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config, LocalConfig
from kmsplugin.daemon.errors import printable
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.daemon.options import Command
from kmsplugin.tool.commands.options import file_option, recovery_keys_option
from kmsplugin.tool.keys.in_process import daemon_with_same_backends, opened_keys
from kmsplugin.tool.keys.recovery import read_keys
from kmsplugin.tool.snapshot.keys import BackupKeys
from kmsplugin.tool.snapshot.reader import open_snapshot
from kmsplugin.tool.snapshot.revisions import Snapshot

prefix_option = click.option(
    "--etcd-prefix", default="/registry", metavar="PREFIX", help="The apiserver's --etcd-prefix."
)


@contextlib.contextmanager
def snapshot_with_progress(file: Path, prefix: str) -> Iterator[Snapshot]:
    """The bar is shown only if standard error is a terminal."""
    with open_snapshot(file, prefix) as snapshot, contextlib.ExitStack() as stack:
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = tqdm(desc=printable(file.name), total=snapshot.source.size, unit="B", unit_scale=True, leave=False)
            snapshot.on_progress = stack.enter_context(bar).update
        yield snapshot


def with_keys(function: Command) -> Command:
    """Adds the flags that give keys, and passes them to the command as `keys`."""

    @file_option(
        "--keyring",
        "keyrings",
        multiple=True,
        help="A local keyring or its archive. Can be repeated. If another TPM sealed it, also give --recovery-key.",
    )
    @recovery_keys_option("A recovery key.")
    @file_option(
        "--encryption-config", help="An EncryptionConfiguration, for objects under aescbc, aesgcm or secretbox."
    )
    @file_option(
        "--config",
        "config_file",
        help="Use the backends of this kmsplugin config. Default: this node's config, "
        "unless --keyring or --recovery-key is given.",
    )
    @functools.wraps(function)
    def wrapper(
        keyrings: tuple[Path, ...],
        recovery_keys: tuple[Path, ...],
        encryption_config: Path | None,
        config_file: Path | None,
        **others: Any,
    ) -> Any:
        with contextlib.ExitStack() as opened:
            private = read_keys(recovery_keys)
            configs = [Config(backend=(LocalConfig(path),)) for path in keyrings]
            # A key that the user names must stand alone, or a drill could pass on the node's own keys.
            if config_file or not (private or keyrings):
                configs.append(ConfigSource(config_file).load())
            sources = [*(key.open for key in private), *(_lazily(each, private, opened) for each in configs)]
            return function(keys=BackupKeys(sources, encryption_config), **others)

    return wrapper


def _lazily(
    config: Config, recovery_keys: list[PrivateKey], opened: contextlib.ExitStack
) -> Callable[[WrappedDek], bytes]:
    """Opens the backends when the first DEK needs them, so that a file with none costs no login and no PIN attempt."""
    keys = functools.cache(
        lambda: (
            daemon_with_same_backends(config)
            or opened.enter_context(opened_keys(replace(config, key_hierarchy=False), recovery_keys))
        )
    )
    opening = threading.Lock()

    def unwrap(wrapped: WrappedDek) -> bytes:
        with opening:
            source = keys()
        return source.unwrap(wrapped)

    return unwrap
