# For /etc/rancher/k3s/config.yaml.d/kmsplugin.yaml. docs/k3s.md has the steps.
kube-apiserver-arg+:
  - encryption-provider-config=/etc/rancher/k3s/kmsplugin-encryption.yaml
  - encryption-provider-config-automatic-reload=true
