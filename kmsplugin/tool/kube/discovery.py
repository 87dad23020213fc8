"""Asks the apiserver which resources there are, and where their objects are served."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.resources import Resource, Selection
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.output import tell

_METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = 500
_LIST_THEM = "`kubectl api-resources -o name` lists them"


@dataclass(frozen=True)
class Served:
    resource: Resource
    root: str
    namespaced: bool
    aliases: tuple[str, ...] = ()  # Its singular and short names.

    def path(self, namespace: str = "", name: str = "") -> str:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{self.root}{scope}/{self.resource.plural}" + (f"/{quote(name, safe='')}" if name else "")


def served_resources(kube: Kube, groups: Collection[str] = ("*",)) -> list[Served]:
    """The resources of these API groups whose objects can be rewritten."""
    found: dict[Resource, Served] = {}
    for group, root in _roots(kube):
        if "*" not in groups and group not in groups:
            continue
        try:
            entries = kube.get(root).get("resources") or ()
        except ApiError as error:
            tell(f"Skipping {root}, which does not answer: {error}")
            continue
        for entry in entries:
            if "/" not in entry["name"] and {"list", "patch"} <= set(entry["verbs"]):
                resource = Resource(entry["name"], group)
                aliases = entry.get("singularName") or entry.get("kind", "").lower(), *entry.get("shortNames", ())
                found.setdefault(resource, Served(resource, root, entry["namespaced"], aliases))
    return list(found.values())


def resolve(kube: Kube, selection: Selection) -> list[Served]:
    """The chosen resources that can be rewritten. A name that matches none is an error."""
    found, served = served_resources(kube, [chosen.group for chosen in selection.resources]), dict[Resource, Served]()
    for chosen in selection.resources:
        matches = [entry for entry in found if chosen.covers(entry.resource)]
        if not matches:
            raise KmsError(f"the apiserver has no resource {chosen}", _LIST_THEM)
        matches = [entry for entry in matches if entry.namespaced or not selection.namespaces]
        if not matches:
            raise KmsError(f"{chosen} is not namespaced; leave --namespace out")
        for entry in matches:
            served.setdefault(layout.stored_as(entry.resource), entry)
    return list(served.values())


def meanings(name: Resource, served: Sequence[Served]) -> list[Resource]:
    """What kubectl would take the name for: it may be singular or short, lack its group, or have a version in it."""
    groups = (name.group, re.sub(r"^v[0-9]+((alpha|beta)[0-9]+)?(\.|$)", "", name.group))
    named = [each.resource for each in served if name.plural in (each.resource.plural, *each.aliases)]
    found = [each for each in named if each.group in groups] or ([] if name.group else named)
    return list(dict.fromkeys(map(layout.stored_as, found)))


def full_name(name: Resource, served: Sequence[Served]) -> Resource:
    """The name as an EncryptionConfiguration must spell it. The apiserver accepts any other, and encrypts nothing."""
    found = (
        [each.resource for each in served if name.covers(each.resource)][:1] if name.wild else meanings(name, served)
    )
    if len(found) > 1:
        raise ConfigError(f"{name} could mean {' or '.join(map(str, found))}", "give the full name")
    if found:
        return name if name.wild else found[0]
    if "." not in name.group or name.group in {each.group for each in layout.BUILT_IN}:
        raise ConfigError(
            f"the apiserver has no resource {name}",
            f"{_LIST_THEM}. For a CRD that is not installed yet, give its full name, such as tokens.example.com",
        )
    tell(f"Note: the apiserver does not serve {name} yet. It will be encrypted only if its CRD has exactly that name.")
    return name


def pages(kube: Kube, path: str, **query: object) -> Iterator[dict[str, Any]]:
    """Lists metadata only, so no Secret's data reaches this process."""
    token = None
    while True:
        try:
            page = kube.get(path, _METADATA_LIST, limit=_PAGE, **{"continue": token}, **query)
        except ApiError as error:
            if error.status != 410 or token is None:
                raise
            # The answer to an expired token has one that goes on from the same place. Without it, start over.
            token = error.body.get("metadata", {}).get("continue")
            continue
        yield page
        if not (token := page["metadata"].get("continue")):
            return


def labelled_crds(kube: Kube, selector: str) -> list[Resource]:
    try:
        listed = pages(kube, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", labelSelector=selector)
        found = [Resource.parse(item["metadata"]["name"]) for page in listed for item in page["items"] or ()]
    except ApiError as error:
        raise KmsError(f"cannot list CRDs by --crd-selector: {error}") from None
    if not found:
        raise KmsError(f"no CRD matches {selector}; see `kubectl get crd --show-labels`")
    return found


def control_plane_nodes(kube: Kube) -> dict[str, dict[str, str]]:
    """Each one's name, and its annotations."""
    listed = pages(kube, "/api/v1/nodes", labelSelector="node-role.kubernetes.io/control-plane")
    nodes = (item["metadata"] for page in listed for item in page["items"] or ())
    return {node["name"]: node.get("annotations") or {} for node in nodes}


def cluster_uid(kube: Kube) -> str:
    """That of the namespace kube-system, which stands for the cluster's."""
    return str(kube.get("/api/v1/namespaces/kube-system")["metadata"]["uid"])


def _roots(kube: Kube) -> Iterator[tuple[str, str]]:
    yield "", "/api/v1"
    for group in kube.get("/apis")["groups"]:
        versions = [group["preferredVersion"], *group["versions"]]
        for version in dict.fromkeys(version["groupVersion"] for version in versions):
            yield group["name"], f"/apis/{version}"
