"""`kmsplugin key list`."""

import contextlib
from pathlib import Path

from kmsplugin.daemon.backends import open_backend
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import LocalConfig, VaultConfig
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.backend_set import unique_names
from kmsplugin.daemon.core.report import BackendReport, KeyReport, State
from kmsplugin.daemon.errors import ConfigError, KmsError, NoWritingKey
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.options import command, json_option, token_option
from kmsplugin.tool.keys.local import LocalAdmin
from kmsplugin.tool.keys.opening import rejected_pins, through_daemon, with_token
from kmsplugin.tool.output import print_json, print_table, tell
from kmsplugin.tool.wording import format_time


@command("kmsplugin key list --json")
@token_option
@json_option
@with_config
def key_list(source: ConfigSource, token_file: Path | None, as_json: bool) -> int:
    """List the keys of every backend.

    The daemon need not be running. If it is, it is asked in place of a login to Vault. Exits with 1 if a backend fails.
    """
    config = source.load()
    if token_file and not any(isinstance(backend, VaultConfig) for backend in config.backend):
        raise ConfigError("--token-file is for a Vault backend, and the config has none")
    pins = rejected_pins(config)
    wanted = [with_token(backend, token_file) for backend in config.backend]
    backends = [through_daemon(config, backend) or open_backend(backend, pins) for backend in wanted]
    reports: list[BackendReport] = []
    retired: dict[str, dict[int, Kek | None]] = {}
    names = unique_names([backend.name for backend in backends])
    for name, backend, settings in zip(names, backends, config.backend, strict=True):
        try:
            with contextlib.closing(backend):
                listing = backend.list_keys()
            keys = tuple(KeyReport.of(kek, listing.active) for kek in listing.keys)
            retired[name] = dict.fromkeys(listing.retired)
            if isinstance(settings, LocalConfig):
                retired[name] = _archived(settings)
            only_decrypts = keys and isinstance(listing.writer, NoWritingKey)
            problem = listing.writer if isinstance(listing.writer, KmsError) and not only_decrypts else KmsError()
        except KmsError as error:
            keys, problem = (), error
        cause = str(problem)
        keyring = str(settings.keyring) if isinstance(settings, LocalConfig) else ""
        state: State = "failed" if cause else "ok"
        reports.append(BackendReport(name, not reports, state, cause, keys=keys, keyring=keyring, code=problem.code))
    problems = [f"{report.name}: {report.cause}" for report in reports if report.cause]
    if as_json:
        versions = {name: list(keks) for name, keks in retired.items() if keks}
        print_json({"backends": reports, "retired_versions": versions}, ok=not problems)
    elif rows := [
        (key.id, key.version, format_time(key.created), _role(each, key)) for each in reports for key in each.keys
    ]:
        old = [_retired_row(name, version, kek) for name, keks in retired.items() for version, kek in keks.items()]
        print_table(("KEY ID", "VERSION", "CREATED", "ROLE"), [*old, *rows])
    for line in problems:
        tell(f"kmsplugin: {line}")
    return 1 if problems else 0


def _archived(settings: LocalConfig) -> dict[int, Kek | None]:
    """An archive that does not open is no fault of the keyring's, so the keyring is still listed."""
    try:
        return {entry.version: entry.kek for entry in LocalAdmin(settings).archived()}
    except KmsError as error:
        tell(f"Warning: the retired keys are not listed: {error}")
        return {}


def _retired_row(backend: str, version: int, kek: Kek | None) -> tuple[str, int, str, str]:
    """Vault does not say when a retired version was made, so its whole id is not known."""
    return kek.id if kek else f"{backend}:v{version}", version, format_time(kek.created if kek else None), "retired"


def _role(backend: BackendReport, key: KeyReport) -> str:
    if backend.writes and key.active:
        return "active"
    staged = backend.writes and any(other.active and other.version < key.version for other in backend.keys)
    return "staged" if staged else "decrypt-only"
