# For the inventory's group_vars/k8s_cluster. docs/installers.md#kubespray has the steps.
kube_encrypt_secret_data: false  # This turns off Kubespray's own key, and its own flag.
kube_kubeadm_apiserver_extra_args:
  encryption-provider-config: /etc/kubernetes/enc/encryption.yaml
  encryption-provider-config-automatic-reload: "true"
apiserver_extra_volumes:
  - {name: kmsplugin-config, hostPath: /etc/kubernetes/enc, mountPath: /etc/kubernetes/enc, readOnly: true}
  - {name: kmsplugin, hostPath: /run/kmsplugin, mountPath: /run/kmsplugin, readOnly: false}
