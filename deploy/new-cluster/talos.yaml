# Documents for the control plane's machine config, in Talos 1.14 or later. docs/installers.md#talos has the steps.
apiVersion: v1alpha1
kind: KubeEtcdEncryptionConfig
config:
  resources:
    - resources: [secrets]
      providers:
        # Talos gives its apiserver no extra mounts, so the socket is an abstract one in the node's network namespace.
        - kms: {apiVersion: v2, name: kmsplugin, endpoint: "unix:///@kmsplugin", timeout: 3s}
---
apiVersion: v1alpha1
kind: EtcFileConfig
name: kmsplugin/config.toml
mode: 0o640
contents: |
  socket = "unix:///@kmsplugin"

  [[backend]]
  type = "vault"
  address = "https://vault.example.com:8200"
  key = "kubernetes"
  auth = { method = "approle", role_id = "ROLE-ID", secret_id_file = "secret-id" }
---
apiVersion: v1alpha1
kind: EtcFileConfig
name: kmsplugin/secret-id
mode: 0o640
contents: SECRET-ID
---
apiVersion: v1alpha1
kind: KubeStaticPodConfig
name: kmsplugin
pod:
  apiVersion: v1
  kind: Pod
  metadata: {name: kmsplugin, namespace: kube-system}
  spec:
    hostNetwork: true
    dnsPolicy: Default
    priorityClassName: system-node-critical
    automountServiceAccountToken: false
    # The group is root's, since the two files above belong to it.
    securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
    containers:
      - name: kmsplugin
        image: localhost/kmsplugin:0.3.0  # Change this to the name under which you have pushed the image.
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        resources: {requests: {cpu: 250m, memory: 192Mi}}
        volumeMounts: [{name: config, mountPath: /etc/kmsplugin, readOnly: true}]
    volumes: [{name: config, hostPath: {path: /etc/kmsplugin}}]
