"""Risks for later, of which `check` warns without failing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.report import BackendReport, Report
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.recovery import private_key_beside, still_on_node


def credentials_running_out(backends: Sequence[BackendReport]) -> Iterator[Finding]:
    for backend in backends:
        if backend.credential_warning:
            fix = "write a new secret id to its file; `kmsplugin doctor` prints the command"
            yield Finding(
                "warning",
                "login",
                f"{backend.name}: {backend.credential_warning}",
                fix,
                code=Code.SECRET_ID_RUNNING_OUT,
                about=(backend.name,),
            )


def risks_of(report: Report) -> Iterator[Finding]:
    yield from credentials_running_out(report.backends)
    active, keyring = keyid.parse(report.key_id), report.backends[0].keyring
    if active and keyring and (path := private_key_beside(Path(keyring), active.recovery)):
        yield still_on_node(path)
