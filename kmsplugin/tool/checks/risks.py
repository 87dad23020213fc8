"""Risks for later, of which `check` warns without failing."""

from collections.abc import Iterator
from pathlib import Path

from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.recovery import private_key_beside, still_on_node


def risks_of(report: Report) -> Iterator[Finding]:
    active, keyring = keyid.parse(report.key_id), report.backends[0].keyring
    if active and keyring and (path := private_key_beside(Path(keyring), active.recovery)):
        yield still_on_node(path)
