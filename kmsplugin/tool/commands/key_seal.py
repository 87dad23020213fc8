"""`kmsplugin key seal`."""

import time
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.client import ask_to_refresh
from kmsplugin.tool.commands.options import command, json_option, keyring_backend_option, recovery_keys_option
from kmsplugin.tool.keys.opening import first_keyring, keyring_admin
from kmsplugin.tool.output import print_json, say, tell

_DAEMON_TIMEOUT = 5.0


@command("kmsplugin key seal")
@recovery_keys_option("Use this recovery key to open a keyring that another TPM sealed.")
@keyring_backend_option
@json_option
@with_config
def key_seal(source: ConfigSource, recovery_keys: tuple[Path, ...], number: int | None, as_json: bool) -> None:
    """Encrypt the local keyring with this machine's TPM.

    The keyring and its archive are also encrypted to recovery_public_key, in case the TPM is lost. Key ids do not
    change. Run it again after you change the recovery key, or with --recovery-key after you replace the TPM.
    """
    config = source.load()
    number = number or first_keyring(config)
    admin, before = keyring_admin(config, number, recovery_keys), ask_to_refresh(config.address)
    working = {each.name for each in before.backends if each.state == "ok"} if isinstance(before, Report) else set()
    sealed = admin.seal(lambda: _confirm_with_daemon(config.address, working))
    after = ask_to_refresh(config.address)
    if as_json:
        key_id = after.key_id if isinstance(after, Report) else None
        print_json({"files": list(map(str, sealed)), "daemon_key_id": key_id}, ok=True)
    else:
        say(f"Sealed {' and '.join(map(str, sealed))}.")
    if not isinstance(after, Report):
        tell(
            f"No daemon answers on {config.address}. Once it runs, "
            "`kmsplugin status` shows whether it can open the file."
        )
    tell(
        "Back the sealed file up. If the keyring was not sealed before, its old bytes may still be on the disk and in "
        "backups, so rotate the key once every node is sealed."
    )


def _confirm_with_daemon(address: SocketAddress, working: set[str]) -> None:
    """That root can reach the TPM does not show that the daemon can."""
    deadline = time.monotonic() + _DAEMON_TIMEOUT
    while working and isinstance(report := ask_to_refresh(address), Report):
        causes = [each.cause for each in report.backends if each.name in working and each.state != "ok"]
        if not causes:
            return
        if time.monotonic() > deadline:
            raise KmsError(
                f"the running daemon cannot open the sealed keyring, so it was put back as it was: {causes[0]}"
            )
        time.sleep(0.5)
