# The least that `kmsplugin check`, `verify` and `key retire` need of the API. It allows reading no Secret.
#   kubectl apply -f deploy/rbac-check.yaml
# Put the user in the group kmsplugin:checkers, or change the three bindings' subject.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kmsplugin-check
rules:
  # Which file and key ids each apiserver has, and why a provider is unhealthy.
  - nonResourceURLs: [/metrics, /readyz, /readyz/*, /version]
    verbs: [get]
  # Which control-plane nodes are down.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  # The uid by which the evidence names the cluster.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kmsplugin-check, namespace: kube-system}
rules:
  # What the next upgrade would make the apiserver's manifest from.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config]
    verbs: [get]
  # Which apiservers are alive, and what the other nodes have recorded.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  # This node's own record.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kmsplugin]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kmsplugin-check, namespace: default}
rules:
  # The apiservers' addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get]
---
# Holds the records. It is made here because the right to create cannot be limited to one name.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: kmsplugin, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kmsplugin-check
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kmsplugin-check}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "kmsplugin:checkers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kmsplugin-check, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kmsplugin-check}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "kmsplugin:checkers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kmsplugin-check, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kmsplugin-check}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "kmsplugin:checkers"}]
