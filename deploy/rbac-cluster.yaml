# What `kmsplugin reencrypt` and `rotate-keys` need across a cluster. Bind it to the operator:
#   kubectl create clusterrolebinding kmsplugin-operator --clusterrole=kmsplugin-operator --user=NAME
# kmsplugin asks only for metadata, but whoever may list or patch Secrets may read them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kmsplugin-operator
rules:
  # Add each other resource that you encrypt.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, patch]
  # Which apiservers are alive, where they are, and which key id each has.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get]
  - nonResourceURLs: [/metrics, /readyz, /readyz/*, /version]
    verbs: [get]
  # Which control-plane nodes are down, and what the next upgrade would make the apiserver's manifest from.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config]
    verbs: [get]
  # The commands share a lock on the Lease below.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kmsplugin]
    verbs: [patch]
  # rotate-keys with a local keyring on several nodes: which cluster this is.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # encryption-config --crd-selector
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list]
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: kmsplugin, namespace: kube-system}
