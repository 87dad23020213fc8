"""`kmsplugin key import`."""

import sys
from functools import partial
from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import KeyReport, Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.files import read_bytes, read_standard_input
from kmsplugin.daemon.options import FILE, with_config
from kmsplugin.tool.actions.key_guards import refuse_to_displace
from kmsplugin.tool.client import ask_to_refresh
from kmsplugin.tool.commands.options import command, json_option, keyring_backend_option, recovery_keys_option
from kmsplugin.tool.keys.opening import first_keyring, keyring_admin
from kmsplugin.tool.output import print_json, say, tell
from kmsplugin.tool.wording import counted


@command("kmsplugin key import backup.json --recovery-key recovery.pem --tpm")
@click.argument("file", type=FILE, required=False)
@click.option("--tpm", is_flag=True, help="If this node has no keyring yet, seal the new one to its TPM.")
@recovery_keys_option("Use this recovery key to open a keyring that another TPM sealed.")
@click.option("--retired", is_flag=True, help="Also bring back keys that this node has retired.")
@keyring_backend_option
@json_option
@with_config
def key_import(
    source: ConfigSource,
    file: Path | None,
    tpm: bool,
    recovery_keys: tuple[Path, ...],
    retired: bool,
    number: int | None,
    as_json: bool,
) -> None:
    """Add the keys from FILE or standard input to the local keyring.

    No key is removed, and it is safe to repeat. If the node had a keyring, new keys only decrypt until you run
    `kmsplugin key activate`.
    """
    config = source.load()
    number = number or first_keyring(config)
    data, origin = _read(file)
    merged, sealed = keyring_admin(config, number, recovery_keys).import_keys(
        data, origin, seal=tpm, with_retired=retired, confirm=partial(refuse_to_displace, config, number)
    )
    active = next((kek for kek in merged.ring.keks if kek.version == merged.ring.active), None)
    added, left_out = [KeyReport.of(each.kek, active) for each in merged.added], [e.kek.id for e in merged.retired]
    report = ask_to_refresh(config.address)
    if as_json:
        key_id = report.key_id if isinstance(report, Report) else None
        print_json({"added": added, "left_out": left_out, "sealed": sealed, "daemon_key_id": key_id}, ok=True)
    else:
        for key in added:
            staged = active and key.version > active.version
            role = f"is staged until you run `kmsplugin key activate {key.version}`" if staged else "only decrypts"
            say(f"Added {key.id}, which {'encrypts new data' if key.active else role}.")
        say(f"The keyring has {counted(len(merged.ring.entries), 'key')}, and is {'' if sealed else 'not '}sealed.")
    if left_out:
        tell(f"Left out {', '.join(left_out)}, which this node has retired. --retired brings them back.")
    if not isinstance(report, Report):
        tell(f"No daemon answers on {config.address}.")
    elif not {key.id for backend in report.backends for key in backend.keys} >= set(merged.ring.by_id):
        tell("Warning: the running daemon has not loaded these keys; see `kmsplugin status`.")


def _read(file: Path | None) -> tuple[bytes, Path]:
    """Returns the keyring's bytes, and what to call it in an error."""
    if file is not None and str(file) != "-":
        return read_bytes(file, "keyring"), file
    if sys.stdin.isatty():
        raise click.UsageError("Name a FILE, or pipe `kmsplugin key export` in.")
    if not (data := read_standard_input(sys.stdin.buffer, "the keyring")).strip():
        raise KmsError("nothing came on standard input; did `kmsplugin key export` fail?")
    return data, Path("on standard input")
