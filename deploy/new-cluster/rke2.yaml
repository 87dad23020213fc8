# For /etc/rancher/rke2/config.yaml.d/kmsplugin.yaml. docs/k3s.md has the steps.
kube-apiserver-arg+:
  # This path exists only inside the pod. RKE2 would mount a file of the node on its own, and never see it replaced.
  - encryption-provider-config=/etc/kmsplugin-encryption/encryption.yaml
  - encryption-provider-config-automatic-reload=true
kube-apiserver-extra-mount+:
  - /etc/rancher/rke2/kmsplugin:/etc/kmsplugin-encryption:ro
  - /run/kmsplugin:/run/kmsplugin
