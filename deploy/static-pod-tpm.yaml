# A patch that lets static-pod.yaml open a sealed keyring. docs/container.md shows how to apply it.
# Kubernetes gives a device only to a privileged container. This one is still not root, and so has no capability in
# effect; but it loses its seccomp profile, and sees the node's other devices, as far as their modes allow.
spec:
  containers:
    - name: kmsplugin
      securityContext:
        privileged: true
        allowPrivilegeEscalation: null
