"""The steps of `scrub`, and its verdict on each file."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.scrub import folders, members
from kmsplugin.tool.actions.scrub.search import UNKNOWN, in_etcd_file, in_kine_file, unidentified_bytes
from kmsplugin.tool.actions.scrub.strays import judge_strays
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import objects
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS, Resource
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding, all_proven, merged
from kmsplugin.tool.kube.lock import ClusterLock
from kmsplugin.tool.node.etcd_members import MemberFolders, kine_folder
from kmsplugin.tool.output import tell
from kmsplugin.tool.wording import counted

NOT_SEEN = ("other members' disks", "blocks that the file system has freed", "backups and other copies")
_KINE_DATABASE = "state.db"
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
        if resource == UNKNOWN:
            writers = {IDENTITY, *map(self.rules.writer, self.rules.resources)}
            return protection.provider not in {each.name for each in writers}
        if resource in layout.INTERNAL:
            return False
        if protection.provider != self.rules.writer(resource).name:
            return True
        return protection.ours and protection.key_id not in self.key_ids


@dataclass
class _Search:
    """The files that have been searched, and the old values in them."""

    in_use: _InUse
    values_in: Callable[[Path], Counter[tuple[Resource, Protection]]]
    files: dict[str, int] = field(default_factory=dict)
    old: list[OldValues] = field(default_factory=list)

    def through(self, paths: Sequence[Path]) -> None:
        for path in paths:
            try:
                found, size = self.values_in(path), path.stat().st_size
            except FileNotFoundError:
                continue  # etcd has just dropped it.
            except OSError as error:
                raise KmsError(f"cannot search {path}: {error.strerror}") from None
            self.files[str(path)], counts = size, Counter[tuple[str, str]]()
            for (resource, protection), count in found.items():
                if self.in_use.is_old(resource, protection):
                    how = "plaintext" if protection.provider == IDENTITY.name else protection.provider
                    counts[layout.label(resource), protection.key_id or how] += count
            self.old += [OldValues(str(path), *what, count) for what, count in sorted(counts.items())]


def scrub(survey: Survey, keys: KeySource, data_dir: Path | None, *, dry_run: bool) -> Scrubbed:
    stores = survey.require_etcd()
    if stores.unread:
        raise KmsError(stores.unread[0])
    if stores.foreign:
        raise KmsError(f"this etcd is not the node's: {stores.foreign}")
    main, settings = stores.etcds[0], survey.node.settings if survey.node else None
    if main.cluster_id:
        local = folders.members_here(stores.etcds, settings, data_dir)
        folders.require_readable(local)
        search = _Search(_in_use(survey, keys), partial(in_etcd_file, prefix=main.prefix))
        done, findings = _scrub_etcd(survey, local, search, dry_run=dry_run)
    else:
        folder = data_dir or kine_folder(settings)
        if folder is None or not os.access(folder / _KINE_DATABASE, os.R_OK):
            raise ConfigError(
                f"kine's {_KINE_DATABASE} was not found", "run this as root, or name its folder with --data-dir"
            )
        search = _Search(_in_use(survey, keys), in_kine_file)
        done, findings = [], _scrub_kine(main, folder, search, dry_run=dry_run)
    resources = list(search.in_use.rules.by_name)
    return Scrubbed(
        all_proven(findings), dry_run, f"{main.cluster_id:x}", resources, done, search.files, search.old, findings
    )


def _scrub_kine(kine: Etcd, folder: Path, search: _Search, *, dry_run: bool) -> list[Finding]:
    if not dry_run:
        members.compact_kine(kine)
    search.through(folders.files_in(folder))
    message = "kine cannot be defragmented, and this search of its files misses custom resources and old keys"
    return [Finding("unproven", "kine", message, "docs/scrub.md#kine says what is left to do")]


def _scrub_etcd(
    survey: Survey, local: Sequence[MemberFolders], search: _Search, *, dry_run: bool
) -> tuple[list[members.Defragmented], list[Finding]]:
    voters = [member for etcd in survey.etcds for member in members.healthy_members(etcd)]
    findings, done = list(folders.doubts_about(local, survey.etcds)), []
    if dry_run:
        tell(f"Would compact etcd, and defragment {', '.join(member.name for member in voters)}.")
    else:
        before = {member: member.database.stat().st_ino for member in local}
        with _turn(survey, voters):
            done = [row for etcd in survey.etcds for row in members.defragment(etcd, local)]
        # A defragmentation makes a new file. Two etcds that were set up alike have the same ids, and differ in this.
        learners = {each.id for etcd in survey.etcds for each in etcd.members() if each.is_learner}
        for member in local:
            if member.database.stat().st_ino == before[member] and (member.ids() or (0, 0))[1] not in learners:
                findings.append(folders.not_running(member))
    findings += (finding for etcd in survey.etcds for finding in members.left_to_do(etcd))
    listing = folders.list_files(local)
    search.through([*listing.own, *listing.strays])
    dirty = {Path(row.file) for row in search.old}
    for member in local:
        findings += _judge_own_files(member, dirty, dry_run=dry_run)
    return done, merged(findings, judge_strays(listing.strays, dirty))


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


def _turn(survey: Survey, voters: Sequence[members.Member]) -> contextlib.AbstractContextManager[None]:
    """Two nodes that each paused a member would take etcd's quorum away."""
    if any(member.out_of_space for member in voters):
        reason = "While etcd refuses writes"
    else:
        try:
            return ClusterLock(survey.kube).hold(members.DEFRAGMENTING)
        except ConfigError:
            reason = "With no kubeconfig"
    tell(f"{reason}, this cannot take turns with other nodes. Do not run it on two at once.")
    return contextlib.nullcontext()


def _judge_own_files(member: MemberFolders, dirty: Collection[Path], *, dry_run: bool) -> Iterator[Finding]:
    database, for_real = member.database, "run this command without --dry-run"
    if database in dirty:
        fix = for_real if dry_run else "run `kmsplugin check`, and then this command again"
        yield Finding("failed", "file", f"etcd's database, {database}, holds old values", fix)
    elif dry_run and (size := unidentified_bytes(database)):
        # Pieces in a database that was defragmented a moment ago are of values that were in use at that moment.
        message = f"{size:,} bytes of free space in {database} are pieces of values of which nothing can be told"
        yield Finding("unproven", "file", message, for_real)
    if logs := [path for path in dirty if path.parent == member.log and path.suffix == ".wal"]:
        message = f"etcd's write-ahead log holds old values, in {counted(len(logs), 'file')}"
        yield Finding("failed", "log", message, _FOR_THE_LOG)
