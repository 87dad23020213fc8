"""Commands that look inside a backup. Only `get` prints what an object holds."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from kmsplugin.cli import options
from kmsplugin.cli.options import FILE, NAMESPACE, RESOURCE, Command, example, json_flag, stack
from kmsplugin.cli.output import opened_snapshot, print_json, print_table, say, tell
from kmsplugin.cli.tables import print_findings, print_needs
from kmsplugin.config.load import Source
from kmsplugin.config.schema import Config, LocalConfig
from kmsplugin.core.errors import KmsError
from kmsplugin.core.formats.recovery import PrivateKey
from kmsplugin.store.resources import EVERYTHING, ObjectName, Resource, Selection

if TYPE_CHECKING:
    from kmsplugin.backups.keys import BackupKeys, Unwrap
    from kmsplugin.core.formats.envelope import WrappedDek

_prefix = click.option("--etcd-prefix", default="/registry", show_default=True, help="The apiserver's --etcd-prefix.")
_key_flags = stack(
    click.option(
        "--keyring",
        "keyrings",
        type=FILE,
        metavar="FILE",
        multiple=True,
        help="An archive will do, and a sealed one with --recovery-key. Repeatable.",
    ),
    options.recovery_keys("A recovery key, or one of its shares. Repeatable."),
    click.option("--encryption-config", type=FILE, metavar="FILE", help="For aescbc, aesgcm and secretbox."),
    click.option(
        "--config", type=FILE, metavar="FILE", help="Use its backends. With no other KEK, the usual config's."
    ),
)


def _with_keys(command: Command) -> Command:
    """Adds the flags that give keys, and hands them over as `keys`."""

    @_key_flags
    @functools.wraps(command)
    def wrapper(
        keyrings: tuple[Path, ...],
        recovery_keys: tuple[Path, ...],
        encryption_config: Path | None,
        config: Path | None,
        **others: Any,
    ) -> Any:
        from kmsplugin.backends.recovery.keyfile import read_keys
        from kmsplugin.backups.keys import BackupKeys

        with contextlib.ExitStack() as opened:
            private = read_keys(recovery_keys)
            sources: list[Unwrap] = [key.open for key in private]
            for path in keyrings:
                sources.append(opened.enter_context(_backends(Config(backend=(LocalConfig(path),)), private)))
            # A key that the user names must stand alone, or a drill could pass on the node's own keys.
            if config or not sources:
                sources.append(opened.enter_context(_backends(Source(config).load(), private)))
            return command(keys=BackupKeys(sources, encryption_config), **others)

    return wrapper


@contextlib.contextmanager
def _backends(config: Config, recovery_keys: list[PrivateKey]) -> Iterator["Unwrap"]:
    """They are opened when the first DEK needs them, so that a file with none costs no login and no PIN attempt."""
    from kmsplugin.cli.keys import opened_keys

    with contextlib.ExitStack() as opened:
        keyholder = functools.cache(
            lambda: opened.enter_context(opened_keys(replace(config, key_hierarchy=False), recovery_keys))
        )

        def unwrap(wrapped: "WrappedDek") -> bytes:
            return keyholder().unwrap(wrapped)

        yield unwrap


@click.group(epilog=example("kmsplugin snapshot keys backup.db"))
def snapshot() -> None:
    """Look inside a backup, with no etcd, apiserver or daemon.

    FILE is an etcd snapshot, k3s's zip of one, a stopped member's db, or kine's SQLite file. It is never written to.
    """


@snapshot.command(epilog=example("kmsplugin snapshot keys /backups/*.db"))
@click.argument("files", type=FILE, metavar="FILE...", nargs=-1, required=True)
@_prefix
@json_flag
def keys(files: tuple[Path, ...], etcd_prefix: str, as_json: bool) -> int:
    """Show which keys a restore needs, and what is in plaintext. Needs no key."""
    from kmsplugin.backups.needs import needs_of

    found, errors = [], []
    for file in files:
        try:
            with opened_snapshot(file, etcd_prefix) as opened:
                needs = needs_of(opened, str(file))
        except KmsError as error:
            errors.append(str(error))
            tell(f"kmsplugin: {error}")
            continue
        found.append(needs)
        if not as_json:
            print_needs(needs)
    if as_json:
        print_json({"files": found} | ({"error": "; ".join(errors)} if errors else {}), ok=not errors)
    return 1 if errors else 0


@snapshot.command(epilog=example("kmsplugin snapshot verify backup.db --keyring keyring.archive.json"))
@click.argument("file", type=FILE)
@_with_keys
@_prefix
@json_flag
def verify(file: Path, keys: "BackupKeys", etcd_prefix: str, as_json: bool) -> int:
    """Open every encrypted object. An old key is no failure."""
    from kmsplugin.backups import contents

    with opened_snapshot(file, etcd_prefix) as opened:
        result = contents.verify(opened, keys)
    if as_json:
        print_json(result, ok=result.ok)
        return 0 if result.ok else 1
    say(f"{file}: {result.kind}, revision {result.revision}")
    if rows := [(row.resource, row.objects - row.plaintext, row.plaintext, row.unopenable) for row in result.resources]:
        print_table(("RESOURCE", "ENCRYPTED", "PLAINTEXT", "UNOPENABLE"), rows)
    print_findings(result.findings)
    for caveat in result.caveats:
        say(f"Note: {caveat}.")
    say(f"OK: all {result.encrypted} encrypted object(s) open." if result.ok else "FAILED: see each cure above.")
    return 0 if result.ok else 1


@snapshot.command("list", epilog=example("kmsplugin snapshot list backup.db secrets -n default"))
@click.argument("file", type=FILE)
@click.argument("resource", type=RESOURCE, required=False)
@options.namespaces
@click.option("--deleted", is_flag=True, help="List deleted objects whose last version it still has.")
@_prefix
@json_flag
def list_names(
    file: Path, resource: Resource | None, namespaces: tuple[str, ...], deleted: bool, etcd_prefix: str, as_json: bool
) -> None:
    """List the objects' names. Needs no key."""
    from kmsplugin.backups import contents

    with opened_snapshot(file, etcd_prefix) as opened:
        found = contents.names(opened, Selection((resource or EVERYTHING,), namespaces), deleted=deleted)
    if as_json:
        print_json({"objects": found}, ok=True)
    else:
        print_table(
            ("RESOURCE", "NAMESPACE", "NAME"), [(each.resource, each.namespace or "-", each.name) for each in found]
        )


@snapshot.command(epilog=example("kmsplugin snapshot get backup.db secrets db-password -n shop"))
@click.argument("file", type=FILE)
@click.argument("resource", type=RESOURCE)
@click.argument("name")
@click.option("--namespace", "-n", type=NAMESPACE, help="Else default.")
@click.option("--deleted", is_flag=True, help="The last version of an object that had been deleted.")
@click.option("--raw", is_flag=True, help="The decrypted bytes as they are, for any kind of object.")
@_with_keys
@_prefix
def get(
    file: Path,
    resource: Resource,
    name: str,
    namespace: str | None,
    deleted: bool,
    raw: bool,
    keys: "BackupKeys",
    etcd_prefix: str,
) -> None:
    """Print one object, as JSON that `kubectl create -f -` takes."""
    from kmsplugin.backups import contents
    from kmsplugin.store.objects import restorable

    if resource.wild:
        raise click.UsageError("Name one resource, such as secrets.")
    if raw and sys.stdout.isatty():
        raise click.UsageError("--raw is binary; send it to a file or a pipe.")
    with opened_snapshot(file, etcd_prefix) as opened:
        revision = contents.find(opened, ObjectName(resource, namespace or "", name), deleted=deleted)
    for caveat in opened.source.caveats:
        tell(f"Note: {file}: {caveat}.")
    try:
        plain = contents.content_of(revision, resource, keys)
        restored = None if raw else restorable(plain)
    except KmsError as error:
        raise KmsError(f"{resource} {name}: {error}") from None
    if restored and restored.owners:
        tell(f"Note: its owners are left out, or it might be collected at once: {', '.join(restored.owners)}.")
    click.echo(json.dumps(restored.document, indent=2) if restored else plain, nl=not raw)
