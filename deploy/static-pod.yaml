# For /etc/kubernetes/manifests. docs/container.md has the steps.
# It refers to nothing in the Kubernetes API, since the apiserver waits for it.
apiVersion: v1
kind: Pod
metadata:
  name: kmsplugin
  namespace: kube-system
  labels:
    component: kmsplugin
    tier: control-plane
spec:
  # The pod network and the cluster's DNS need the apiserver.
  hostNetwork: true
  dnsPolicy: Default
  priorityClassName: system-node-critical
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: kmsplugin
      image: localhost/kmsplugin:0.3.0
      imagePullPolicy: IfNotPresent
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      resources:
        requests:
          # On a busy node this is its share of the CPU. The apiserver waits for it, so it gets as much.
          cpu: 250m
          memory: 192Mi
      # A restart empties the memory that carries the cluster through an outage, so this must not depend
      # on the backend. Naming the socket keeps it from depending on the config file too. It is patient,
      # since a restart would only make a busy node worse.
      livenessProbe:
        exec:
          command: [kmsplugin, status, --live, --socket, /run/kmsplugin/kms.sock]
        initialDelaySeconds: 60
        periodSeconds: 60
        timeoutSeconds: 60
        failureThreshold: 3
      volumeMounts:
        - {name: socket, mountPath: /run/kmsplugin}
        # Folders, not files: a file that is replaced would leave its mount stale.
        - {name: config, mountPath: /etc/kmsplugin, readOnly: true}
        - {name: keyring, mountPath: /var/lib/kmsplugin, readOnly: true}
  volumes:
    - name: socket
      hostPath: {path: /run/kmsplugin, type: Directory}
    - name: config
      hostPath: {path: /etc/kmsplugin, type: Directory}
    - name: keyring
      hostPath: {path: /var/lib/kmsplugin, type: Directory}
