# A control plane whose machine image has the kmsplugin package. docs/installers.md#cluster-api has the steps.
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: example
spec:
  version: v1.34.0
  replicas: 3
  machineTemplate:
    spec:
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: DockerMachineTemplate, name: example}
  kubeadmConfigSpec:
    files:
      - path: /etc/kmsplugin/config.toml
        owner: root:kmsplugin
        permissions: "0640"
        contentFrom: {secret: {name: example-kmsplugin, key: config.toml}}
      - path: /etc/kmsplugin/secret-id
        owner: root:kmsplugin
        permissions: "0640"
        contentFrom: {secret: {name: example-kmsplugin, key: secret-id}}
      - path: /etc/kubernetes/enc/encryption.yaml
        permissions: "0600"
        contentFrom: {secret: {name: example-kmsplugin, key: encryption.yaml}}
    preKubeadmCommands:
      - systemctl enable --now kmsplugin
    clusterConfiguration:
      apiServer:
        extraArgs:
          - {name: encryption-provider-config, value: /etc/kubernetes/enc/encryption.yaml}
          - {name: encryption-provider-config-automatic-reload, value: "true"}
        extraVolumes:
          - {name: kmsplugin-config, hostPath: /etc/kubernetes/enc, mountPath: /etc/kubernetes/enc, readOnly: true, pathType: Directory}
          - {name: kmsplugin, hostPath: /run/kmsplugin, mountPath: /run/kmsplugin, pathType: DirectoryOrCreate}
