"""`kmsplugin doctor`: looks at a node as a security engineer would, and changes nothing."""

from collections.abc import Iterator
from pathlib import Path

from kmsplugin.backends.pins import RejectedPins
from kmsplugin.client import ask_to_refresh
from kmsplugin.cluster.node.find import find_node
from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG
from kmsplugin.config.load import Source
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.core.keyadmin import Finding
from kmsplugin.doctor.apiserver import check_apiserver
from kmsplugin.doctor.backends import check_backends
from kmsplugin.doctor.daemon import check_daemon
from kmsplugin.doctor.permissions import check_files


def examine(source: Source, encryption_config: Path | None, manifest: Path | None) -> Iterator[Finding]:
    try:
        config = source.load()
    except ConfigError as error:
        yield Finding("failure", "config", str(error), "mend it; docs/configuration.md lists every setting")
        return
    yield Finding("ok", "config", f"{source.path} is valid" if source.path else "no file; the defaults apply")
    node = None
    try:
        node = find_node(manifest, config.address, encryption_config)
    except ConfigError as error:
        yield Finding("failure", "apiserver", str(error), "mend that file, or name another with --apiserver-manifest")
    file = encryption_config or (node.settings.file_of(ENCRYPTION_FLAG) if node else None)
    yield from check_files(config, source.path, file)
    # The daemon goes first, so that a PIN which it has seen rejected is not tried a second time.
    report = ask_to_refresh(config.address)
    pins = RejectedPins(() if isinstance(report, KmsError) else report.rejected_pin_files)
    key_id = yield from check_backends(config, pins)
    yield from check_daemon(config.address, report, key_id)
    yield from check_apiserver(node, encryption_config, config.address)
