"""Has the apiserver write objects again, by sending each an empty merge patch.

The apiserver stores the result only if the object is under an old key or provider. The patch names no
field, so it changes none and cannot undo another writer's change.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NoReturn

from tqdm import tqdm

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts.objects import create_again, describe, serve_again
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.etcd.free_space import FreeSpace
from kmsplugin.tool.etcd.inventory import Entry, ObjectGroup, chosen_entries, name_of
from kmsplugin.tool.etcd.opening import Opener, Protection
from kmsplugin.tool.etcd.resources import EVERYTHING, ObjectName, Resource, Selection
from kmsplugin.tool.etcd.values import Provider, provider_name
from kmsplugin.tool.kube.client import ApiError
from kmsplugin.tool.kube.discovery import pages, resolve
from kmsplugin.tool.kube.served import Served
from kmsplugin.tool.output import tell
from kmsplugin.tool.wording import counted

# Whether an object that is protected in this way needs a rewrite.
IsStale = Callable[[Resource, Protection], bool]
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
FAILURES_KEPT = 1000
PatchResult = Literal["pending", "rewritten", "unchanged", "vanished", "failed"]


@dataclass
class Tally:
    resource: str
    objects: int = 0
    pending: int = 0  # In a dry run, those that would get a patch.
    rewritten: int = 0
    unchanged: int = 0
    vanished: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Failure:
    resource: str
    name: str
    problem: str


@dataclass
class Rewritten:
    resources: list[Tally] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Target:
    name: ObjectName
    version: str
    current: bool = False


def missing_right(verb: str, served: Served, namespace: str, *, scoped: bool) -> KmsError:
    where = f"in namespace {namespace}" if namespace else "across the cluster"
    fix = (
        "deploy/rbac-namespace.yaml"
        if scoped
        else "deploy/rbac-cluster.yaml, or rewrite only your own namespace with --namespace"
    )
    return KmsError(f"forbidden: you lack the right to {verb} {served.resource} {where}; grant it as in {fix}")


class Rewriter:
    """Patches the objects of some resources, several at a time, and counts what came of each."""

    def __init__(self, survey: Survey, namespaces: Sequence[str] = (), *, dry_run: bool = False) -> None:
        self._survey, self._kube, self._parallel = survey, survey.kube, survey.where.kube.parallel
        self._namespaces, self._dry_run = tuple(namespaces), dry_run
        self._result = Rewritten()
        self._lock = threading.Lock()
        self._spaces: list[FreeSpace] = []

    def run(self, resources: Sequence[Served], is_stale: IsStale | None = None) -> Rewritten:
        """With `is_stale`, the objects are listed from etcd and not from the API, and only stale ones get a patch."""
        self._spaces = self.measure_free_space(resources, is_stale)
        for space in self._spaces:
            if space.paced:
                tell(
                    f"{space.summary}, so the rewrite {'would' if self._dry_run else 'will'} pause for compactions, "
                    "which can take ten minutes each."
                )
            elif self._dry_run:
                tell(f"{space.summary}, which leaves room for the rewrite.")
        if len(self._spaces) < max(1, len(self._survey.etcds)):
            tell(
                "Warning: etcd's free space could not be measured. Until the next compaction, "
                "each rewritten object takes its room twice."
            )
        for served in resources:
            tally = Tally(str(served.resource))
            self._result.resources.append(tally)
            with tqdm(desc=tally.resource, unit=" objects", disable=None, leave=False) as bar:
                targets = self._stored(served, is_stale) if is_stale else self._listed(served, tally, bar)
                self._work_through(served, targets, tally, bar.update)
        return self._result

    def measure_free_space(self, resources: Sequence[Served], is_stale: IsStale | None = None) -> list[FreeSpace]:
        """For each etcd whose quota is known. Raises if one is too full."""

        def sizes(etcd: Etcd) -> Iterator[int]:
            return (
                len(entry.value)
                for served in resources
                for entry, stale in self._entries(etcd, served, is_stale)
                if stale
            )

        return [FreeSpace(etcd, etcd.quota, partial(sizes, etcd)) for etcd in self._survey.etcds if etcd.quota]

    def move(self, groups: Sequence[ObjectGroup]) -> None:
        """Rewrites the objects that are protected like these. Raises if the apiserver refuses any."""
        # The objects are listed with no file at hand, which can cut a key's name at a colon.
        stale = {
            (group.resource, name, group.protection.key_id)
            for group in groups
            for name in (group.protection.provider, provider_name(Provider(group.protection.provider).mark))
        }
        served = resolve(self._kube, Selection((EVERYTHING,)))
        chosen = [each for each in served if any(layout.chooses(each.resource, group.resource) for group in groups)]
        result = self.run(chosen, lambda resource, now: (resource, now.provider, now.key_id) in stale)
        tell(f"Rewrote {counted(sum(tally.rewritten for tally in result.resources), 'object')}.")
        for group in groups:
            if not any(layout.chooses(each.resource, group.resource) for each in chosen):
                fix = serve_again(group.resource, self._survey.etcds[0].prefix)
                raise KmsError(
                    f"the API does not serve {layout.label(group.resource)}, so it cannot rewrite {describe(group)}",
                    f"{fix}. Then run this command again",
                )
        if result.failures:
            failure = result.failures[0]
            count = counted(sum(tally.failed for tally in result.resources), "object")
            raise KmsError(
                f"{count} could not be rewritten, such as {failure.resource} {failure.name}: {failure.problem}"
            )

    def _work_through(
        self, served: Served, targets: Iterator[_Target], tally: Tally, advance: Callable[[], object]
    ) -> None:
        # The listing runs only a little ahead of the patches, which keeps memory flat.
        slots = threading.Semaphore(2 * self._parallel)
        fatal: list[Exception] = []

        def count(outcome: PatchResult) -> None:
            with self._lock:
                tally.objects += 1
                setattr(tally, outcome, getattr(tally, outcome) + 1)
                advance()

        def work(target: _Target) -> None:
            try:
                if not fatal:
                    count(self._patch(served, target))
            except Exception as error:
                fatal.append(error)
            finally:
                slots.release()

        def finish_writes() -> None:
            for _ in range(2 * self._parallel):
                slots.acquire()
            slots.release(2 * self._parallel)

        pool = ThreadPoolExecutor(self._parallel)
        try:
            for target in targets:
                if fatal:
                    break
                if target.current or self._dry_run:
                    count("unchanged" if target.current else "pending")
                else:
                    for space in self._spaces:
                        space.take(finish_writes)
                    slots.acquire()
                    pool.submit(work, target)
            pool.shutdown()
        except BaseException:
            self._kube.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
            raise
        if fatal:
            raise fatal[0]

    def _patch(self, served: Served, target: _Target) -> PatchResult:
        name = target.name
        path = served.path(name.namespace, name.name)
        try:
            reply = self._kube.send("PATCH", path, {}, accept=_METADATA, content_type="application/merge-patch+json")
        except ApiError as error:
            # An object whose namespace is gone also gets a 404, about the namespace, and is still stored.
            if error.status == 404 and error.body.get("details", {}).get("kind") in (served.resource.plural, None):
                return "vanished"
            if error.status == 403 and "cannot patch resource" in str(error):
                raise missing_right("patch", served, name.namespace, scoped=bool(self._namespaces)) from None
            if error.status == 404:
                fix = f"{create_again([name.namespace])}, and then this command again"
            else:
                fix = (
                    "let the webhook or policy that refuses it allow an update that changes nothing, "
                    "or correct or delete the object"
                )
            self._fail(served, str(name), f"{error}; {fix}" if error.status < 500 else error)
            return "failed"
        return "unchanged" if reply["metadata"]["resourceVersion"] == target.version else "rewritten"

    def _listed(self, served: Served, tally: Tally, bar: "tqdm[NoReturn]") -> Iterator[_Target]:
        listed = 0
        for namespace in self._namespaces or ("",):
            try:
                for page in pages(self._kube, served.path(namespace)):
                    items = [item["metadata"] for item in page["items"] or ()]
                    listed += len(items)
                    bar.total = listed + page["metadata"].get("remainingItemCount", 0)
                    for item in items:
                        name = ObjectName(served.resource, item.get("namespace", ""), item["name"])
                        yield _Target(name, item["resourceVersion"])
            except ApiError as error:
                if error.status == 403:
                    raise missing_right("list", served, namespace, scoped=bool(namespace)) from None
                with self._lock:
                    tally.failed += 1
                self._fail(served, f"{namespace}/*" if namespace else "*", f"cannot list them: {error}; try --etcd")

    def _stored(self, served: Served, is_stale: IsStale) -> Iterator[_Target]:
        for etcd in self._survey.etcds:
            for entry, stale in self._entries(etcd, served, is_stale):
                yield _Target(name_of(entry.key, etcd.prefix), str(entry.mod_revision), current=not stale)

    def _entries(self, etcd: Etcd, served: Served, is_stale: IsStale | None) -> Iterator[tuple[Entry, bool]]:
        selection, opener = Selection((layout.stored_as(served.resource),), self._namespaces), Opener()
        for resource, entry in chosen_entries(etcd, selection):
            yield entry, is_stale is None or is_stale(resource, opener.open(entry.key, entry.value, ())[0])

    def _fail(self, served: Served, name: str, problem: object) -> None:
        with self._lock:
            if len(self._result.failures) < FAILURES_KEPT:
                self._result.failures.append(Failure(str(served.resource), name, str(problem)))
