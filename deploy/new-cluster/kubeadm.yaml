# For `kubeadm init --config`. docs/kubeadm.md has the steps.
# Before kubeadm 1.31 the version is v1beta3, where extraArgs is a map from names to values.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
apiServer:
  extraArgs:
    - {name: encryption-provider-config, value: /etc/kubernetes/enc/encryption.yaml}
    - {name: encryption-provider-config-automatic-reload, value: "true"}
  # Mount folders, because the file and the socket are both replaced while the apiserver runs.
  extraVolumes:
    - {name: kmsplugin-config, hostPath: /etc/kubernetes/enc, mountPath: /etc/kubernetes/enc, readOnly: true, pathType: Directory}
    - {name: kmsplugin, hostPath: /run/kmsplugin, mountPath: /run/kmsplugin, pathType: DirectoryOrCreate}
