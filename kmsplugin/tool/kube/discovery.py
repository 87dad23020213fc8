"""Asks the apiserver which resources there are, and where their objects are served."""

from collections.abc import Collection, Iterator
from typing import Any

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.resources import Resource, Selection
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.kube.served import LIST_THEM, Served
from kmsplugin.tool.output import tell

_METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = 500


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
            raise KmsError(f"the apiserver has no resource {chosen}", LIST_THEM)
        matches = [entry for entry in matches if entry.namespaced or not selection.namespaces]
        if not matches:
            raise KmsError(f"{chosen} is not namespaced; leave --namespace out")
        for entry in matches:
            served.setdefault(layout.stored_as(entry.resource), entry)
    return list(served.values())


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
