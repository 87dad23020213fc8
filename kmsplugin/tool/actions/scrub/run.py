"""The steps of `scrub`, and its verdict on each file."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.scrub import members, search
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.rules import objects
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS, Resource
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding, all_proven
from kmsplugin.tool.kube.lock import ClusterLock
from kmsplugin.tool.node.etcd_folders import etcd_folders
from kmsplugin.tool.output import counted, tell

NOT_SEEN = ("other members' disks", "blocks that the file system has freed", "backups and other copies")
_ETCD_DATABASE, _KINE_DATABASE = "member/snap/db", "state.db"
_FOR_THE_LOG = (
    "only etcd can drop its log. Wait until it has written five newer log files, or replace this member, or restore a "
    "new snapshot into an empty folder; docs/scrub.md has the steps. Then run this command again"
)


@dataclass(frozen=True, order=True)
class OldValues:
    file: str
    resource: str
    stored_as: str  # "plaintext", a provider, or a key id.
    count: int


@dataclass(frozen=True)
class Scrubbed:
    ok: bool
    dry_run: bool
    cluster_id: str
    resources: list[str]  # Those that the EncryptionConfiguration names.
    defragmented: list[members.Defragmented]
    files: dict[str, int]  # Every file that was searched, with its size.
    old_values: list[OldValues]
    findings: list[Finding]
    not_seen: Sequence[str] = NOT_SEEN


@dataclass(frozen=True)
class _InUse:
    """What the cluster stores with today. Any other value in a file is an old one."""

    rules: Rules
    key_ids: frozenset[str]

    def is_old(self, resource: Resource, protection: Protection) -> bool:
        if resource == search.UNKNOWN:
            writers = {IDENTITY, *map(self.rules.writer, self.rules.resources)}
            return protection.provider not in {each.name for each in writers}
        if resource in layout.INTERNAL:
            return False
        if protection.provider != self.rules.writer(resource).name:
            return True
        return protection.ours and protection.key_id not in self.key_ids


def scrub(survey: Survey, keys: KeySource, data_dir: Path | None, *, dry_run: bool) -> Scrubbed:
    stores = survey.open_etcds()
    if stores.unread:
        raise KmsError(stores.unread[0])
    if stores.foreign:
        raise KmsError(f"this etcd is not the node's: {stores.foreign}")
    main, kine = stores.etcds[0], not stores.etcds[0].cluster_id
    folders = [data_dir] if data_dir else etcd_folders(survey.node.settings if survey.node else None, kine=kine)
    database = folders[0] / (_KINE_DATABASE if kine else _ETCD_DATABASE)
    if not os.access(database, os.R_OK):
        raise ConfigError(f"there is no readable {database}", "run this as root, or name etcd's folder with --data-dir")
    in_use, findings, done = _in_use(survey, keys), list[Finding](), list[members.Defragmented]()
    if kine:
        if not dry_run:
            members.compact_kine(main)
        message = "kine cannot be defragmented, and this search of its files misses custom resources and old keys"
        findings.append(Finding("unproven", "kine", message, "docs/scrub.md#kine says what is left to do"))
    else:
        for etcd in stores.etcds:
            order = ", ".join(member.name for member in members.healthy_members(etcd))
            if dry_run:
                tell(f"Would compact etcd, and defragment {order}.")
        if not dry_run:
            before = database.stat().st_ino
            with _turn(survey):
                done = [row for etcd in stores.etcds for row in members.defragment(etcd)]
            # A defragmentation makes a new file. A copy, or another etcd's folder, would pass for no good reason.
            if database.stat().st_ino == before:
                message = f"{database} has not changed, so it belongs to no running member of this etcd"
                findings.append(Finding("unproven", "folder", message, "name a member's own folder with --data-dir"))
    files, old = dict[str, int](), list[OldValues]()
    for path in _files(folders):
        with contextlib.suppress(FileNotFoundError):  # etcd has just dropped it.
            found = search.in_kine_file(path) if kine else search.in_etcd_file(path, main.prefix)
            files[str(path)], counts = path.stat().st_size, Counter[tuple[str, str]]()
            for (resource, protection), count in found.items():
                if in_use.is_old(resource, protection):
                    how = "plaintext" if protection.provider == IDENTITY.name else protection.provider
                    counts[layout.label(resource), protection.key_id or how] += count
            old += [OldValues(str(path), *what, count) for what, count in sorted(counts.items())]
    findings += [] if kine else _judge(old, database, dry_run=dry_run)
    return Scrubbed(
        all_proven(findings), dry_run, f"{main.cluster_id:x}", list(in_use.rules.by_name), done, files, old, findings
    )


def _in_use(survey: Survey, keys: KeySource) -> _InUse:
    """Raises while a live object is stored in an old way, since nothing that this command does would remove it."""
    here = survey.setup(keys).here
    if here.rules is None:
        raise ConfigError(here.problem, "name the apiserver's file with --encryption-config")
    if here.rules.writer(SECRETS) == IDENTITY:
        raise KmsError("Secrets are still stored in plaintext", "run `kmsplugin enable` first")
    facts = survey.count(Facts(here))
    # A machine that runs only etcd has no daemon to ask for the active key.
    live = {group.protection.key_id for group in facts.groups}
    in_use = _InUse(here.rules, frozenset({here.keys.writes} if here.keys.writes else live))
    for group in facts.groups:
        if in_use.is_old(group.resource, group.protection):
            problem = f"{objects.describe(group)} must be rewritten under the active key first"
            raise KmsError(problem, objects.how_to_rewrite(facts, group))
    return in_use


def _turn(survey: Survey) -> contextlib.AbstractContextManager[None]:
    """Two nodes that each paused a member would take etcd's quorum away."""
    try:
        return ClusterLock(survey.kube).hold("defragmenting etcd")
    except ConfigError:
        tell("With no kubeconfig, this cannot take turns with other nodes. Do not run it on two at once.")
        return contextlib.nullcontext()


def _files(folders: Sequence[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise KmsError(f"cannot search {error.filename}: {error.strerror}")

    # Links are followed, since member/wal is often one, to another disk.
    walked = (each for top in folders for each in os.walk(top, onerror=refuse, followlinks=True))
    return filter(Path.is_file, sorted({Path(folder, name) for folder, _, names in walked for name in names}))


def _judge(old: Sequence[OldValues], database: Path, *, dry_run: bool) -> Iterator[Finding]:
    for file in dict.fromkeys(row.file for row in old if not row.file.endswith(".wal")):
        if file != str(database):
            erase = shlex.join(["shred", "--remove", file])
            fix = f"this member does not use that file. If nothing else needs it, run `{erase}`"
        else:
            fix = (
                "run this command without --dry-run"
                if dry_run
                else "run `kmsplugin check`, and then this command again"
            )
        yield Finding("failed", "file", f"{file} holds old values", fix)
    if logs := {row.file for row in old if row.file.endswith(".wal")}:
        message = f"etcd's write-ahead log holds old values, in {counted(len(logs), 'file')}"
        yield Finding("failed", "log", message, _FOR_THE_LOG)
