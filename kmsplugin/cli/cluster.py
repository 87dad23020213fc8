"""Commands about the cluster: encryption-config, check, verify, reencrypt and rotate-keys."""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kmsplugin.cli import options
from kmsplugin.cli.keys import opened_admin, opened_keys
from kmsplugin.cli.options import FILE, Command, example, json_flag, with_cluster, with_source, with_wanted
from kmsplugin.cli.output import print_json, tell
from kmsplugin.cli.tables import print_evidence, print_rewrite, print_verification
from kmsplugin.config.load import Source
from kmsplugin.config.schema import Config
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.store.resources import SECRETS, Resource

if TYPE_CHECKING:
    from kmsplugin.cluster.jobs.reencrypt import Job, Result
    from kmsplugin.cluster.judge.encryption import Wanted
    from kmsplugin.cluster.survey import Where


@click.command(epilog=example("kmsplugin encryption-config --resource secrets --resource '*.example.com'"))
@options.resources
@click.option("--from", "existing", type=FILE, metavar="FILE", help="Add to this file, keeping its providers.")
@click.option("--read-only", is_flag=True, help="Read with kmsplugin, but leave each writer: a rollout's first step.")
@click.option("--off", is_flag=True, help="Write plaintext, and still read with kmsplugin.")
@click.option("--drop-old", is_flag=True, help="Stop reading kmsplugin's resources with their earlier providers.")
@click.option("--no-identity", is_flag=True, help="Stop reading them as plaintext.")
@click.option("--crd-selector", metavar="LABEL", help="Also the custom resources whose CRDs have this label.")
@click.option("--name", metavar="NAME", help="The provider's name, which is part of every stored value.")
@options.kubeconfig
@options.manifest
@with_source
def encryption_config(
    source: Source,
    resources: tuple[Resource, ...],
    existing: Path | None,
    read_only: bool,
    off: bool,
    drop_old: bool,
    no_identity: bool,
    crd_selector: str | None,
    name: str | None,
    kubeconfig: Path | None,
    context: str | None,
    manifest: Path | None,
) -> None:
    """Print the apiserver's EncryptionConfiguration.

    Before an apiserver gets it, ask `kmsplugin check --next-encryption-config`.
    """
    from kmsplugin.cluster.encryption import document, edit
    from kmsplugin.cluster.node.find import dialect_of, find_node

    if read_only + off + (no_identity or drop_old) > 1:
        raise click.UsageError("--read-only and --off go with neither each other, nor --drop-old or --no-identity.")
    chosen = list(resources or (SECRETS,))
    if crd_selector is not None:
        from kmsplugin.cluster.api.access import KubeAccess
        from kmsplugin.cluster.api.discovery import labelled_crds
        from kmsplugin.cluster.api.kube import Kube

        chosen += labelled_crds(Kube(KubeAccess(kubeconfig, context)), crd_selector)
    address = source.address()
    result = edit.add_plugin(
        document.read(existing) if existing else [],
        chosen,
        address,
        dialect_of(find_node(manifest, address, existing) if existing else None),
        name=name,
        mode="read" if read_only else "off" if off else "write",
        identity=not no_identity,
        old_providers=not drop_old,
    )
    for note in result.notes:
        tell(f"Note: {note}.")
    click.echo(document.dump(result.rules), nl=False)


@click.command(epilog=example("kmsplugin check --next-encryption-config new.yaml"))
@click.option(
    "--next-encryption-config", type=FILE, metavar="FILE", help="Ask if this node's apiserver may get this file now."
)
@click.option("--next-config", type=FILE, metavar="FILE", help="Ask if this node's daemon may get this config now.")
@with_cluster()
@json_flag
@with_source
def check(
    source: Source, where: "Where", next_encryption_config: Path | None, next_config: Path | None, as_json: bool
) -> int:
    """Prove that the whole cluster is sound, or that a change is safe.

    It asks whether every stored object opens, whether every apiserver can read what the others write, and, except of
    a change, whether all is under the active key. Exits 0 only if all of that is proven.
    """
    from kmsplugin.client import Daemon
    from kmsplugin.cluster.jobs.check import check
    from kmsplugin.cluster.survey import Survey

    config = Source(next_config).load() if next_config else None
    address = source.address()
    if config is not None and source.socket is None and not config.address.is_at(address):
        raise KmsError(f"{next_config} moves the socket from {address}, where the apiserver looks, to {config.address}")
    with opened_keys(config) if config else contextlib.nullcontext() as next_keys:
        survey = Survey(where, address, tell, any_process=True)
        evidence = check(survey, Daemon(address), next_encryption_config, next_keys)
    if as_json:
        print_json(evidence, ok=evidence.ok)
    else:
        print_evidence(evidence)
    return 0 if evidence.ok else 1


@click.command(epilog=example("kmsplugin verify --all"))
@with_wanted
@options.recovery_keys(
    "Prove that this key alone opens every object, in every resource unless some are named. Repeat it for shares."
)
@click.option("--allow-empty", is_flag=True, help="Pass even if a resource has no objects.")
@with_cluster()
@json_flag
@with_source
def verify(
    source: Source, where: "Where", wanted: "Wanted", recovery_keys: tuple[Path, ...], allow_empty: bool, as_json: bool
) -> int:
    """Prove from etcd what protects each object.

    Exits 1 unless every chosen object is under the active key, and would open after a restart. What it could not see
    of the cluster is listed, and does not fail it; for a gate, use `kmsplugin check`.
    """
    from kmsplugin.backends.recovery.keyfile import read_keys
    from kmsplugin.client import Daemon
    from kmsplugin.cluster.jobs import verify
    from kmsplugin.cluster.survey import Survey

    if not recovery_keys:
        address = source.address()
        result = verify.verify(Survey(where, address, tell), Daemon(address), wanted, allow_empty=allow_empty)
    else:
        (key, *more), address = read_keys(recovery_keys), Config().address
        if more:
            raise click.UsageError("A drill is of one recovery key: give it whole, or give its shares.")
        with contextlib.suppress(ConfigError):  # A drill needs no config. The socket only helps to find the apiserver.
            address = source.address()
        result = verify.drill(Survey(where, address, tell), wanted.named, key, allow_empty=allow_empty)
    if as_json:
        print_json(result, ok=result.ok)
    else:
        print_verification(result)
    return 0 if result.ok else 1


def _with_job(command: Command) -> Command:
    """Adds the options that reencrypt and rotate-keys share, and prints the result."""

    @with_wanted
    @options.wait("3m")
    @click.option("--qps", type=click.FloatRange(0), default=0, metavar="N", help="At most N requests a second.")
    @click.option("--parallel", type=click.IntRange(1, 256), default=16, metavar="N", help="Patches at once (16).")
    @click.option("--dry-run", is_flag=True, help="Check and count, and change nothing.")
    @with_cluster(rewrites=True)
    @json_flag
    @with_source
    @functools.wraps(command)
    def wrapper(
        source: Source, where: "Where", wanted: "Wanted", wait: float, dry_run: bool, as_json: bool, **given: Any
    ) -> int:
        from kmsplugin.client import Daemon
        from kmsplugin.cluster.jobs.reencrypt import Job, Options
        from kmsplugin.cluster.survey import Survey

        address = source.address()
        job = Job(Options(wanted, wait, dry_run), Survey(where, address, tell), Daemon(address))
        result: Result = command(source, job, **given)
        if as_json:
            print_json(result, ok=result.ok)
        else:
            print_rewrite(result)
        return 0 if result.ok else 1

    return wrapper


@click.command(epilog=example("kmsplugin reencrypt --all"))
@_with_job
def reencrypt(source: Source, job: "Job") -> "Result":
    """Have the apiserver rewrite objects under the active key.

    No field of an object changes. It is safe to interrupt, and to run again.
    """
    from kmsplugin.cluster.jobs.reencrypt import reencrypt

    try:
        return reencrypt(job)
    except KeyboardInterrupt:
        raise KmsError("interrupted, and nothing is lost; run the same command again to finish") from None


@click.command(epilog=example("kmsplugin rotate-keys --token-file ~/.vault-token --server https://10.0.0.12:6443"))
@options.token_file
@click.option(
    "--if-older-than",
    "age",
    type=options.DURATION,
    help="Such as 90d. With a younger key, only finish any rewrite that is left. Safe on every node at once.",
)
@_with_job
def rotate_keys(source: Source, job: "Job", token_file: Path | None, age: float | None) -> "Result":
    """Add a key, wait for every apiserver, rewrite, and verify."""
    from kmsplugin.cluster.jobs.rotate import FINISH, rotate_if_older, rotate_keys

    config = source.load()
    if getattr(config.backend[0], "active_version", None):
        raise ConfigError(
            "active_version holds writes back; use `key rotate`, raise it on every node, then `reencrypt`"
        )
    with opened_admin(config, token_file) as admin:
        result = rotate_keys(job, admin) if age is None else rotate_if_older(job, admin, age)
    if not result.ok and result.rotated:
        tell(f"The key was added, but not every object is under it. Once the causes are mended, {FINISH}")
    return result
