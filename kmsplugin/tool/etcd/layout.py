"""Where the apiserver keeps each resource in etcd, below its prefix."""

from kmsplugin.tool.etcd.resources import ObjectName, Resource, Selection

# A custom resource's key begins with its group. These leave the group out.
_BUILT_IN = {
    "": "configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims persistentvolumes pods "
    "podtemplates replicationcontrollers resourcequotas secrets serviceaccounts services",
    "admissionregistration.k8s.io": "mutatingadmissionpolicies mutatingadmissionpolicybindings "
    "mutatingwebhookconfigurations validatingadmissionpolicies validatingadmissionpolicybindings "
    "validatingwebhookconfigurations",
    "apps": "controllerrevisions daemonsets deployments replicasets statefulsets",
    "autoscaling": "horizontalpodautoscalers",
    "batch": "cronjobs jobs",
    "certificates.k8s.io": "certificatesigningrequests clustertrustbundles podcertificaterequests",
    "coordination.k8s.io": "leasecandidates leases",
    "discovery.k8s.io": "endpointslices",
    "flowcontrol.apiserver.k8s.io": "flowschemas prioritylevelconfigurations",
    "internal.apiserver.k8s.io": "storageversions",
    "networking.k8s.io": "ingressclasses ingresses ipaddresses networkpolicies servicecidrs",
    "node.k8s.io": "runtimeclasses",
    "policy": "poddisruptionbudgets",
    "rbac.authorization.k8s.io": "clusterrolebindings clusterroles rolebindings roles",
    "resource.k8s.io": "deviceclasses devicetaintrules resourceclaims resourceclaimtemplates resourceslices",
    "scheduling.k8s.io": "priorityclasses",
    "storage.k8s.io": "csidrivers csinodes csistoragecapacities storageclasses volumeattachments "
    "volumeattributesclasses",
    "storagemigration.k8s.io": "storageversionmigrations",
}
_IRREGULAR = {
    "endpoints": "services/endpoints",
    "ingresses": "ingress",
    "nodes": "minions",
    "replicationcontrollers": "controllers",
    "services": "services/specs",
}
_FOLDERS = {
    Resource(plural, group): _IRREGULAR.get(plural, plural)
    for group, plurals in _BUILT_IN.items()
    for plural in plurals.split()
}
_SHORT_NAMES = {
    "cm": "configmaps",
    "deploy": "deployments",
    "ns": "namespaces",
    "po": "pods",
    "sa": "serviceaccounts",
    "svc": "services",
}
BUILT_IN = tuple(_FOLDERS)
_RESOURCES = {folder: resource for resource, folder in _FOLDERS.items()}
_ALIASES = {Resource("events", "events.k8s.io"): Resource("events")}

# The group of a built-in resource that is newer than the table above.
UNKNOWN_GROUP = "unknown"
# The apiserver's own records. No API reaches them, so no command can rewrite them. The last is for keys with
# no folder, such as kine's /registry/health.
INTERNAL = frozenset(Resource(folder, UNKNOWN_GROUP) for folder in ("ranges", "masterleases", "peerserverleases", ""))
# Stands for whatever shares the etcd under another prefix, such as a second cluster.
OUTSIDE = Resource("keys outside the apiserver's prefix", UNKNOWN_GROUP)


def label(resource: Resource) -> str:
    return resource.plural if resource.group == UNKNOWN_GROUP else str(resource)


def stored_as(resource: Resource) -> Resource:
    return _ALIASES.get(resource, resource)


def locate(key: str) -> ObjectName:
    parts = key.split("/")
    if "/".join(parts[:2]) in _RESOURCES and len(parts) > 2:
        resource, rest = _RESOURCES["/".join(parts[:2])], parts[2:]
    elif "." in parts[0] and len(parts) > 2:
        resource, rest = Resource(parts[1], parts[0]), parts[2:]
    else:
        resource, rest = _RESOURCES.get(parts[0], Resource(parts[0], UNKNOWN_GROUP)), parts[1:]
    return ObjectName(resource, rest[0] if len(rest) == 2 else "", rest[1] if len(rest) == 2 else "/".join(rest))


def chooses(chosen: Resource, stored: Resource) -> bool:
    if stored in INTERNAL:
        return chosen.group == "*"
    if stored.group == UNKNOWN_GROUP and chosen.group in _BUILT_IN:
        return chosen.plural in ("*", stored.plural)  # It may be in this group, so it must not be passed over.
    return chosen.covers(stored) or any(chosen.covers(alias) and stored == to for alias, to in _ALIASES.items())


def may_mean(spelled: Resource, stored: Resource) -> bool:
    """Whether kubectl could take this name for that resource: it may be singular or short, and may lack its group."""
    word = spelled.plural
    plurals = (word, f"{word}s", f"{word}es", f"{word.removesuffix('y')}ies", _SHORT_NAMES.get(word))
    return chooses(spelled, stored) or (stored.plural in plurals and spelled.group in ("", stored.group))


def may_be(named: Resource, stored: Resource) -> bool:
    """Whether a resource's exact name may stand for this stored one, which may be newer than the table above."""
    return named == stored or (stored.group == UNKNOWN_GROUP and not named.wild and chooses(named, stored))


def selects(selection: Selection, name: ObjectName) -> bool:
    if selection.namespaces and name.namespace not in selection.namespaces:
        return False
    return any(chooses(resource, name.resource) for resource in selection.resources)


def folders_of(selection: Selection) -> list[str]:
    """Folders that do not overlap, and hold every chosen object between them."""
    folders = {folder_of(resource) for resource in selection.resources}
    return sorted(each for each in folders if not any(each != other and each.startswith(other) for other in folders))


def folder_of(chosen: Resource) -> str:
    """The smallest range of keys that is sure to hold every chosen object."""
    if folder := _FOLDERS.get(stored_as(chosen)):
        return f"{folder}/"
    if chosen.group in (*_BUILT_IN, "events.k8s.io", "*"):
        return "" if chosen.wild else f"{chosen.plural}/"
    return f"{chosen.group}/" if chosen.wild else f"{chosen.group}/{chosen.plural}/"
