"""`kmsplugin snapshot get`, which is the only command that prints what an object holds."""

import contextlib
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click

from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import FILE
from kmsplugin.tool import goyaml
from kmsplugin.tool.commands.options import NAMESPACE, command, refuse_flags
from kmsplugin.tool.commands.snapshot_options import prefix_option, snapshot_with_progress, with_keys
from kmsplugin.tool.etcd.resources import ObjectName, Resource
from kmsplugin.tool.output import tell
from kmsplugin.tool.snapshot import contents, lookup
from kmsplugin.tool.snapshot.keys import BackupKeys
from kmsplugin.tool.snapshot.objects import restorable
from kmsplugin.tool.snapshot.spool import Spool


@command("kmsplugin snapshot get backup.db.gz secrets -n shop | kubectl create -f -")
@click.argument("file", type=FILE)
@click.argument("words", metavar="RESOURCE [NAME]...", nargs=-1, required=True)
@click.option("--namespace", "-n", type=NAMESPACE, help="The objects' namespace. Default: default.")
@click.option("--all-namespaces", "-A", "everywhere", is_flag=True, help="Look in every namespace.")
@click.option("--output", "-o", type=click.Choice(["json", "yaml"]), help="The format. Default: json.")
@click.option("--deleted", is_flag=True, help="Print the last version of objects that had been deleted.")
@click.option("--raw", is_flag=True, help="Print one object's decrypted bytes as they are stored, whatever its kind.")
@with_keys
@prefix_option
def snapshot_get(
    file: Path,
    words: tuple[str, ...],
    namespace: str | None,
    everywhere: bool,
    output: str | None,
    deleted: bool,
    raw: bool,
    keys: BackupKeys,
    etcd_prefix: str,
) -> int:
    """Print objects from a backup, in a form that `kubectl create -f -` accepts.

    Name them as you would for `kubectl get`, such as `secret db`, `cm/one cm/two`, or `secrets` for all of a namespace.
    If some cannot be found or decrypted, it prints the others and exits with 1.
    """
    wanted = _parse(words)
    single = len(wanted) == 1 and bool(wanted[0].name) and not everywhere
    if everywhere:
        refuse_flags("--all-namespaces is given", namespace=namespace)
    if raw:
        refuse_flags("--raw is given", output=output)
        if not single or sys.stdout.isatty():
            raise click.UsageError("--raw is binary; name one object, and send it to a file or a pipe.")
    with contextlib.closing(Spool()) as spool:
        search = lookup.Search(spool, None if everywhere else namespace or "", deleted=deleted)
        with snapshot_with_progress(file, etcd_prefix) as opened:
            search.read(opened, wanted)
        for caveat in opened.source.caveats:
            tell(f"Note: {file}: {caveat}.")
        problems = search.problems
        decrypted = _decrypted(search.found(), keys, problems)
        if raw:
            for _, plain in decrypted:
                click.echo(plain, nl=False)
                return 0
        elif single:
            for document in itertools.islice(_documents(decrypted, problems), 1):
                click.echo(goyaml.dump(document).rstrip("\n") if output == "yaml" else json.dumps(document, indent=2))
        elif output == "yaml":
            _print_yaml_list(_documents(decrypted, problems))
        else:
            _print_json_list(_documents(decrypted, problems))
    for problem in problems:
        tell(f"kmsplugin: {problem}")
    return 1 if problems else 0


def _decrypted(
    found: Iterator[lookup.Found], keys: BackupKeys, problems: list[str]
) -> Iterator[tuple[ObjectName, bytes]]:
    for name, key, value in found:
        try:
            yield name, contents.content_of(key, value, name.resource, keys)
        except KmsError as error:
            problems.append(f"{name.resource} {name}: {error}")


def _documents(decrypted: Iterator[tuple[ObjectName, bytes]], problems: list[str]) -> Iterator[object]:
    for name, plain in decrypted:
        try:
            restored = restorable(plain)
        except KmsError as error:
            problems.append(f"{name.resource} {name}: {error}")
            continue
        if restored.owners:
            tell(
                f"Note: the owners of {name} are left out, since the garbage collector deletes an object whose owners "
                f"are gone: {', '.join(restored.owners)}."
            )
        yield restored.document


def _print_json_list(documents: Iterator[object]) -> None:
    """One object at a time, so that memory does not grow with their number. With none, it prints nothing."""
    count = 0
    for count, document in enumerate(documents, 1):
        before = '{\n  "apiVersion": "v1",\n  "kind": "List",\n  "items": [\n' if count == 1 else ",\n"
        click.echo(before + textwrap.indent(json.dumps(document, indent=2), "    "), nl=False)
    if count:
        click.echo("\n  ]\n}")


def _print_yaml_list(documents: Iterator[object]) -> None:
    for count, document in enumerate(documents, 1):
        before = "apiVersion: v1\nkind: List\nitems:\n" if count == 1 else ""
        click.echo(before + goyaml.dump([document]), nl=False)


def _parse(words: tuple[str, ...]) -> list[lookup.Wanted]:
    if all("/" in word and not word.endswith("/") for word in words):
        pairs = [(kind, name) for kind, _, name in (word.partition("/") for word in words)]
    elif any("/" in word or not word for word in words):
        raise click.UsageError("Give either RESOURCE and its names, or each object as RESOURCE/NAME.")
    else:
        pairs = [(kind, name) for kind in words[0].split(",") for name in words[1:] or [""]]
    try:
        wanted = [lookup.Wanted(Resource.parse(kind.lower()), name) for kind, name in dict.fromkeys(pairs)]
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if any(each.resource.wild for each in wanted):
        raise click.UsageError("Name a resource such as secrets, without a wildcard.")
    return wanted
