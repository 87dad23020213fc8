"""Commands about a local keyring's file: sealing it to the TPM, and taking its keys to another node."""

import os
import stat
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kmsplugin import files
from kmsplugin.backends import open_keyring
from kmsplugin.cli import options
from kmsplugin.cli.options import FILE, example, json_flag, with_source
from kmsplugin.cli.output import print_json, say, tell
from kmsplugin.config.load import Source
from kmsplugin.config.schema import Config
from kmsplugin.core.errors import KmsError
from kmsplugin.core.report import KeyReport, Report

if TYPE_CHECKING:
    from kmsplugin.backends.local.admin import LocalAdmin

_DAEMON_PATIENCE = 5.0
_recovery_keys = options.recovery_keys("Opens a keyring that another TPM sealed. Repeat it for shares.")


@click.command(epilog=example("kmsplugin key seal"))
@_recovery_keys
@options.backend_place
@json_flag
@with_source
def seal(source: Source, recovery_keys: tuple[Path, ...], place: int, as_json: bool) -> None:
    """Seal the keyring and its archive to this machine's TPM, and to recovery_public_key.

    Key ids do not change. Run it again after changing the recovery key, or with --recovery-key on a new TPM.
    """
    config = source.load()
    admin, before = _keyring(config, place, recovery_keys), _refreshed(config)

    def confirm() -> None:
        """That root can reach the TPM does not show that the daemon can."""
        working = {backend.name for backend in before.backends if backend.state == "ok"} if before else set()
        deadline = time.monotonic() + _DAEMON_PATIENCE
        while working and (after := _refreshed(config)):
            causes = [each.cause for each in after.backends if each.name in working and each.state != "ok"]
            if not causes:
                return
            if time.monotonic() > deadline:
                raise KmsError(
                    f"the running daemon cannot open the sealed keyring, so it was put back as it was: {causes[0]}. "
                    "After an upgrade, install the new unit and restart the daemon first"
                )
            time.sleep(0.5)

    sealed = admin.seal(confirm)
    after = _refreshed(config)
    if as_json:
        print_json({"files": list(map(str, sealed)), "daemon_key_id": after.key_id if after else None}, ok=True)
    else:
        say(f"Sealed {' and '.join(map(str, sealed))}.")
    if after is None:
        tell(f"No daemon answers on {config.address}, so none was seen to open it. Check with `kmsplugin status`.")
    tell(
        "If it was plain, its old bytes may still be on the disk and in backups: rotate the key once every node is "
        "sealed. Back the sealed file up."
    )


@click.command(epilog=example("kmsplugin key export | ssh cp-2 kmsplugin key import"))
@options.recovery_keys("Open a sealed keyring with this, and not with the TPM. Repeat it for shares.")
@options.backend_place
@with_source
def export(source: Source, recovery_keys: tuple[Path, ...], place: int) -> None:
    """Write the keyring, in the clear, to a pipe or a file."""
    if sys.stdout.isatty():
        raise click.UsageError("The keys would stay in this terminal's history; send them to a pipe or a file.")
    data = _keyring(source.load(), place, recovery_keys).export()
    if stat.S_ISREG((info := os.fstat(1)).st_mode) and info.st_uid == os.geteuid():
        os.fchmod(1, 0o600)
    click.echo(data, nl=False)


@click.command("import", epilog=example("kmsplugin key import backup.json --recovery-key recovery.pem --tpm"))
@click.argument("file", type=FILE, required=False)
@click.option("--tpm", is_flag=True, help="Seal the keyring, if it is a new one.")
@_recovery_keys
@click.option("--retired", is_flag=True, help="Also bring back keys that this node has retired.")
@options.backend_place
@json_flag
@with_source
def import_keys(
    source: Source,
    file: Path | None,
    tpm: bool,
    recovery_keys: tuple[Path, ...],
    retired: bool,
    place: int,
    as_json: bool,
) -> None:
    """Merge in a keyring from FILE or standard input. It is safe to repeat.

    New keys only read until `kmsplugin key activate`, unless there was no keyring. No key is dropped.
    """
    piped = file is None or str(file) == "-"
    if piped and sys.stdin.isatty():
        raise click.UsageError("Name a FILE, or pipe `kmsplugin key export` in.")
    config, origin = source.load(), Path("on standard input") if piped or file is None else file
    text = files.read_text_from(sys.stdin.buffer, "the keyring") if piped else files.read_text(origin, "keyring")
    if piped and not text.strip():
        raise KmsError("nothing came on standard input; did `kmsplugin key export` fail?")
    merged, sealed = _keyring(config, place, recovery_keys).take_in(text, origin, seal=tpm, with_retired=retired)
    active = next((kek for kek in merged.ring.keks if kek.version == merged.ring.active), None)
    added, left_out = [KeyReport.of(each.kek, active) for each in merged.added], [e.kek.id for e in merged.retired]
    report = _refreshed(config)
    if as_json:
        fields = {"added": added, "left_out": left_out, "sealed": sealed}
        print_json(fields | {"daemon_key_id": report.key_id if report else None}, ok=True)
    else:
        for key in added:
            staged = active and key.version > active.version
            then = f"is staged until `kmsplugin key activate {key.version}`" if staged else "reads"
            say(f"Added {key.id}, which {'writes' if key.active else then}.")
        say(f"The keyring has {len(merged.ring.entries)} key(s), {'sealed' if sealed else 'in the clear'}.")
    if left_out:
        tell(f"Left out {', '.join(left_out)}, which this node has retired. --retired brings them back.")
    held = {key.id for backend in report.backends for key in backend.keys} if report else set()
    if report is None:
        tell(f"No daemon answers on {config.address}.")
    elif not held >= set(merged.ring.by_id):
        tell("Warning: the running daemon has not taken these keys; see `kmsplugin status`.")


def _keyring(config: Config, place: int, recovery_keys: tuple[Path, ...]) -> "LocalAdmin":
    from kmsplugin.backends.recovery.keyfile import read_keys

    return open_keyring(options.backend_at(config, place), config.recovery, read_keys(recovery_keys))


def _refreshed(config: Config) -> Report | None:
    from kmsplugin.client import ask_to_refresh

    report = ask_to_refresh(config.address)
    return report if isinstance(report, Report) else None
