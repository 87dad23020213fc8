"""Asks the apiserver beforehand whether the operator may do what a rotation takes."""

from collections.abc import Sequence

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.rewrite import missing_right
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.records import LEASE
from kmsplugin.tool.kube.served import Served


def require_rights(kube: Kube, resources: Sequence[Served], namespaces: Sequence[str], verbs: Sequence[str]) -> None:
    for served in resources:
        group, plural = served.resource.group, served.resource.plural
        for namespace in namespaces or ("",):
            for verb in verbs:
                if not _is_allowed(kube, verb=verb, group=group, resource=plural, namespace=namespace):
                    raise missing_right(verb, served, namespace, scoped=bool(namespaces))
    lease = {"group": "coordination.k8s.io", "resource": "leases", "namespace": "kube-system", "name": LEASE}
    if not _is_allowed(kube, verb="patch", **lease):
        raise KmsError("you lack the right to take the lock that the nodes share", "see deploy/rbac-cluster.yaml")


def _is_allowed(kube: Kube, **asked: str) -> bool:
    path, body = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {"spec": {"resourceAttributes": asked}}
    return bool(kube.send("POST", path, body)["status"]["allowed"])
