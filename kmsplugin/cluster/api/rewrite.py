"""Has the apiserver write objects again, by sending each an empty merge patch.

The apiserver stores the result only if the object is under an old key or provider. The patch names no
field, so it changes none and cannot undo another writer's change.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from tqdm import tqdm

from kmsplugin.cluster.api.discovery import Served, pages
from kmsplugin.cluster.api.kube import ApiError, Kube
from kmsplugin.core.errors import KmsError
from kmsplugin.store import layout
from kmsplugin.store.census import chosen_entries, name_of
from kmsplugin.store.resources import ObjectName, Resource, Selection
from kmsplugin.store.scan import Entry, Store

_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
FAILURES_KEPT = 1000
Outcome = Literal["pending", "rewritten", "unchanged", "vanished", "failed"]
IsCurrent = Callable[[Resource, Entry], bool]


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
class Rewrite:
    resources: list[Tally] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Target:
    name: ObjectName
    version: str
    current: bool = False


def missing_right(verb: str, served: Served, namespace: str, *, scoped: bool) -> KmsError:
    where = f"in namespace {namespace}" if namespace else "across the cluster"
    mend = "deploy/rbac-namespace.yaml" if scoped else "deploy/rbac-cluster.yaml, or keep to your own with --namespace"
    return KmsError(f"forbidden: you lack the right to {verb} {served.resource} {where}; grant it as in {mend}")


def _never(resource: Resource, entry: Entry) -> bool:
    return False


class Rewriter:
    """Patches the objects of some resources, several at a time, and counts what came of each."""

    def __init__(self, kube: Kube, namespaces: Sequence[str], *, parallel: int, dry_run: bool) -> None:
        self._kube = kube
        self._namespaces = tuple(namespaces)
        self._parallel = parallel
        self._dry_run = dry_run
        self._result = Rewrite()
        self._lock = threading.Lock()

    def run(self, resources: Sequence[Served], stores: Sequence[Store] = (), is_current: IsCurrent = _never) -> Rewrite:
        """With `stores`, names come from there and not from the API, and objects that are current get no patch."""
        for served in resources:
            tally = Tally(str(served.resource))
            self._result.resources.append(tally)
            with tqdm(desc=tally.resource, unit=" objects", disable=None, leave=False) as bar:
                targets = self._stored(served, stores, is_current) if stores else self._listed(served, tally, bar)
                self._work_through(served, targets, tally, bar.update)
        return self._result

    def _work_through(
        self, served: Served, targets: Iterator[_Target], tally: Tally, advance: Callable[[], object]
    ) -> None:
        # The listing runs only a little ahead of the patches, which keeps memory flat.
        room = threading.Semaphore(2 * self._parallel)
        fatal: list[Exception] = []

        def count(outcome: Outcome) -> None:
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
                room.release()

        pool = ThreadPoolExecutor(self._parallel)
        try:
            for target in targets:
                if fatal:
                    break
                if target.current or self._dry_run:
                    count("unchanged" if target.current else "pending")
                else:
                    room.acquire()
                    pool.submit(work, target)
            pool.shutdown()
        except BaseException:
            self._kube.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
            raise
        if fatal:
            raise fatal[0]

    def _patch(self, served: Served, target: _Target) -> Outcome:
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
            self._fail(served, str(name), error)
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

    def _stored(self, served: Served, stores: Sequence[Store], is_current: IsCurrent) -> Iterator[_Target]:
        selection = Selection((layout.stored_as(served.resource),), self._namespaces)
        for store in stores:
            for resource, entry in chosen_entries(store, selection):
                yield _Target(name_of(entry.key, store.prefix), str(entry.mod_revision), is_current(resource, entry))

    def _fail(self, served: Served, name: str, problem: object) -> None:
        with self._lock:
            if len(self._result.failures) < FAILURES_KEPT:
                self._result.failures.append(Failure(str(served.resource), name, str(problem)))
