"""Commands that make, list and retire keys."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from kmsplugin.backends import for_changes, open_admin, open_backend, open_keyring, with_operator_token
from kmsplugin.backends.pins import RejectedPins
from kmsplugin.cli import keyring, options
from kmsplugin.cli.options import FILE, VERSION, example, json_flag, stack, token_file, with_cluster, with_source
from kmsplugin.cli.output import moment, opened_snapshot, print_json, print_table, say, tell
from kmsplugin.config.load import Source
from kmsplugin.config.schema import Config, RecoveryConfig
from kmsplugin.core.backend import Kek
from kmsplugin.core.errors import ConfigError, KmsError, NoWritingKey
from kmsplugin.core.formats import keyid
from kmsplugin.core.formats.recovery import PrivateKey
from kmsplugin.core.keyadmin import KeyAdmin
from kmsplugin.core.lineup import unique_names
from kmsplugin.core.report import BackendReport, KeyReport, Report

if TYPE_CHECKING:
    from kmsplugin.client import Keyholder
    from kmsplugin.cluster.survey import Where

_common = stack(token_file, json_flag, with_source)


@click.group(commands=[keyring.seal, keyring.export, keyring.import_keys], epilog=example("kmsplugin key rotate"))
def key() -> None:
    """Make, list, rotate, seal, carry and retire KEKs. No command destroys one."""


@key.command(epilog=example("kmsplugin key init --token-file ~/.vault-token"))
@click.option("--tpm", is_flag=True, help="Seal the keyring to this machine's TPM. It needs recovery_public_key.")
@options.backend_place
@_common
def init(source: Source, tpm: bool, place: int, token_file: Path | None, as_json: bool) -> None:
    """Make the first key, never over an existing one."""
    config = source.load()
    with opened_admin(config, token_file, place) as admin:
        maker = open_keyring(options.backend_at(config, place), config.recovery) if tpm else None
        _announce(config, admin, maker.init(seal=True) if maker else admin.init(), "Made", as_json)


@key.command(epilog=example("kmsplugin key rotate --stage"))
@click.option("--stage", is_flag=True, help="Add a version that only reads, until it is activated.")
@_common
def rotate(source: Source, stage: bool, token_file: Path | None, as_json: bool) -> None:
    """Add a version, and have the daemon take it up.

    Stored objects stay under their old keys until `kmsplugin reencrypt`.
    """
    config = source.load()
    with opened_admin(config, token_file) as admin:
        _announce(config, admin, admin.rotate(stage=stage), "Added", as_json)


@key.command(epilog=example("kmsplugin key activate"))
@click.argument("version", type=VERSION, required=False)
@json_flag
@with_source
def activate(source: Source, version: int | None, as_json: bool) -> None:
    """Have a staged local key write: the newest, or VERSION.

    With several nodes, `kmsplugin check` must pass first.
    """
    config = source.load()
    with opened_admin(config, None) as admin:
        _announce(config, admin, admin.activate(version), "Activated", as_json)


@key.command("list", epilog=example("kmsplugin key list --json"))
@_common
def list_keys(source: Source, token_file: Path | None, as_json: bool) -> int:
    """List the keys of every backend."""
    config = source.load()
    pins = _pins(config)
    backends = [open_backend(with_operator_token(backend, token_file), pins) for backend in config.backend]
    reports: list[BackendReport] = []
    for name, backend in zip(unique_names([backend.name for backend in backends]), backends, strict=True):
        try:
            with contextlib.closing(backend):
                listing = backend.list_keys()
            keys = tuple(KeyReport.of(kek, listing.active) for kek in listing.keys)
            only_reads = keys and isinstance(listing.writer, NoWritingKey)
            cause = "" if listing.active or only_reads else str(listing.writer)
        except KmsError as error:
            keys, cause = (), str(error)
        reports.append(BackendReport(name, not reports, "failed" if cause else "ok", cause, keys=keys))
    problems = [f"{report.name}: {report.cause}" for report in reports if report.cause]
    if as_json:
        print_json({"backends": reports}, ok=not problems)
    elif rows := [(k.id, k.version, moment(k.created), _role(report, k)) for report in reports for k in report.keys]:
        print_table(("KEY ID", "VERSION", "CREATED", "ROLE"), rows)
    for problem in problems:
        tell(f"kmsplugin: {problem}")
    return 1 if problems else 0


def _role(backend: BackendReport, key: KeyReport) -> str:
    if backend.writes and key.active:
        return "active"
    staged = backend.writes and any(other.active and other.version < key.version for other in backend.keys)
    return "staged" if staged else "reads"


@key.command(epilog=example("kmsplugin key retire 1"))
@click.argument("version", type=VERSION, required=False)
@options.backend_place
@click.option(
    "--keep-for", type=FILE, metavar="FILE", multiple=True, help="Refuse a key that this snapshot needs. Repeatable."
)
@options.wait("6m")
@with_cluster()
@_common
def retire(
    source: Source,
    version: int | None,
    keep_for: tuple[Path, ...],
    where: "Where",
    wait: float,
    place: int,
    token_file: Path | None,
    as_json: bool,
) -> None:
    """Take VERSION out of use, once nothing is or can be stored under it.

    A local key moves to an archive file, and Vault's min_decryption_version is raised. For an HSM, the
    object that may now go is named. For a backend that only reads, its newest version or none at all clears the
    whole backend for removal from the config.
    """
    from kmsplugin.backups.needs import refuse_if_needed
    from kmsplugin.client import Daemon
    from kmsplugin.cluster.jobs import retire
    from kmsplugin.cluster.survey import Survey

    config = source.load()
    survey = Survey(where, config.address, tell)
    stores = survey.open_etcds()
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(opened_admin(config, token_file, place))
        going = retire.Going.choose(admin, version, writes=place == 1)
        for file in keep_for:
            with opened_snapshot(file, stores.etcds[0].prefix) as snapshot:
                old = refuse_if_needed(snapshot, str(file), going.needed_by)
            if old:
                tell(f"Note: {old} old revision(s) in {file} are under this key. A restore does not read them.")
        keyholder: Keyholder = Daemon(config.address)
        if not isinstance(_refreshed(config), Report):
            backends = tuple(with_operator_token(backend, token_file) for backend in config.backend)
            keyholder = stack.enter_context(opened_keys(replace(config, backend=backends)))
        done = retire.retire(going, survey, keyholder, wait)
    _refreshed(config)
    if as_json:
        print_json(done, ok=True)
    else:
        say(f"None of etcd's {done.scanned} values is under {', '.join(done.key_ids)}.\n{done.message}")
    for name in done.unseen_apiservers:
        tell(
            f"Warning: apiserver {name} was not seen. It has had five minutes to take the newer key; if its daemon "
            "lacks that key, undo this. `kmsplugin check` tells."
        )
    tell(f"Warning: {retire.BACKUPS}")


@contextlib.contextmanager
def opened_admin(config: Config, token_file: Path | None, place: int = 1) -> Iterator[KeyAdmin]:
    backend = for_changes(options.backend_at(config, place), token_file)
    if isinstance(backend, RecoveryConfig):
        raise ConfigError(
            "a recovery backend has no versions; `kmsplugin recovery-key` makes its key, "
            "and `kmsplugin check --next-config` says when it may go"
        )
    if token_file is not None and getattr(backend, "auth", None) is None:
        raise ConfigError("--token-file is for a vault backend, and this one is not")
    with contextlib.closing(open_admin(backend, _pins(config), config.recovery)) as admin:
        yield admin


def opened_keys(
    config: Config, recovery_keys: Sequence[PrivateKey] = ()
) -> contextlib.AbstractContextManager["Keyholder"]:
    """The config's backends, opened by this command itself."""
    from kmsplugin.backends.inprocess import in_process_keys

    return in_process_keys(config, _pins(config), recovery_keys)


def _pins(config: Config) -> RejectedPins:
    report = _refreshed(config) if any(hasattr(backend, "pin_file") for backend in config.backend) else None
    return RejectedPins(report.rejected_pin_files if isinstance(report, Report) else ())


def _refreshed(config: Config) -> Report | KmsError:
    from kmsplugin.client import ask_to_refresh

    return ask_to_refresh(config.address)


def _announce(config: Config, admin: KeyAdmin, kek: Kek, verb: str, as_json: bool) -> None:
    made, report = KeyReport.of(kek, admin.list_keys().active), _refreshed(config)
    serving = report.key_id if isinstance(report, Report) else None
    if as_json:
        print_json({"key": made, "daemon_key_id": serving}, ok=True)
        return
    click.echo(f"{verb} {kek.id}" + ("" if made.active else ", which only reads until it is activated"))
    if isinstance(report, KmsError):
        tell(f"No daemon answers on {config.address}. One that runs elsewhere takes the key up at its next refresh.")
    elif (parsed := keyid.parse(report.key_id)) and parsed.kek == kek.id:
        tell(f"The daemon now writes with {report.key_id}.")
    else:
        causes = "".join(f"; {backend.name}: {backend.cause}" for backend in report.backends if backend.cause)
        tell(f"The daemon writes with {report.key_id or 'no key'}{causes}.")
    if admin.copied_by_hand and verb != "Activated":
        tell("Back the keyring up now, and give it to each node: kmsplugin key export | ssh NODE kmsplugin key import")
