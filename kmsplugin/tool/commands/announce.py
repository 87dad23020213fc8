"""Tells the daemon and the operator about a key that a command has added or activated."""

from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import KeyReport, Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.client import ask_to_refresh
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.output import print_json, say, tell


def announce(config: Config, admin: KeyAdmin, kek: Kek, verb: str, as_json: bool, **more: object) -> None:
    """`more` are further fields for the JSON."""
    key, report = KeyReport.of(kek, admin.list_keys().active), ask_to_refresh(config.address)
    if as_json:
        daemon_key_id = report.key_id if isinstance(report, Report) else None
        print_json({"key": key, "daemon_key_id": daemon_key_id, **more}, ok=True)
        return
    say(f"{verb} {kek.id}" + ("" if key.active else ", which only decrypts until it is activated"))
    if isinstance(report, KmsError):
        tell(f"No daemon answers on {config.address}. One that runs elsewhere will find the key at its next refresh.")
    elif (parsed := keyid.parse(report.key_id)) and parsed.kek == kek.id:
        tell(f"The daemon now encrypts with {report.key_id}.")
    else:
        causes = "".join(f"; {backend.name}: {backend.cause}" for backend in report.backends if backend.cause)
        tell(f"The daemon encrypts with {report.key_id or 'no key'}{causes}.")
    if isinstance(report, Report) and verb == "Created" and (lost := report.lost_key_ids or report.missing_key_ids):
        tell(f"Warning: a new key opens nothing that is stored under {', '.join(lost)}. Run `kmsplugin doctor`.")
    if admin.copied_by_hand and verb != "Activated":
        tell("Copy it to each other control-plane node: kmsplugin key export | ssh NODE kmsplugin key import")


def tell_if_backup_is_outdated(config: Config, admin: KeyAdmin) -> None:
    """For a command that has just added a key."""
    listing = admin.list_keys()
    if admin.copied_by_hand and not any(map(config.policy.recovery_for, listing.keys)):
        tell(
            "No recovery key covers the new key, so any earlier backup of the keyring is now out of date. "
            "Run `kmsplugin key export > FILE`, and keep FILE off this node."
        )


def tell_about_recovery(key_id: str) -> None:
    parsed = keyid.parse(key_id)
    if parsed and parsed.recovery:
        tell(f"The recovery key {parsed.recovery} is set, and also opens what is stored under this key.")
    else:
        tell(
            "No recovery key is set, so if this key is lost, so is every Secret and every backup. "
            "docs/recovery.md says how to set one."
        )
