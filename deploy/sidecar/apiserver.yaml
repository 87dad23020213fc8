# An apiserver that runs as a pod of another cluster, with kmsplugin as its sidecar. docs/sidecar.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-apiserver
spec:
  replicas: 1
  selector: {matchLabels: {component: kube-apiserver}}
  template:
    metadata: {labels: {component: kube-apiserver}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
      # With restartPolicy: Always, this container starts before the apiserver and is stopped after it.
      initContainers:
        - name: kmsplugin
          image: localhost/kmsplugin:0.3.0
          restartPolicy: Always
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          resources: {requests: {cpu: 250m, memory: 192Mi}}
          # A new pod has no DEKs in memory, so it must not replace an old one while Vault is down.
          startupProbe: {exec: {command: [kmsplugin, status]}, periodSeconds: 5, timeoutSeconds: 60, failureThreshold: 120}
          volumeMounts:
            - {name: socket, mountPath: /run/kmsplugin}
            - {name: kmsplugin, mountPath: /etc/kmsplugin, readOnly: true}
      containers:
        - name: kube-apiserver
          image: localhost/kube-apiserver:v1.34.0  # Change this to the image that you use.
          command:
            - kube-apiserver
            - --encryption-provider-config=/etc/kubernetes/enc/encryption.yaml
            - --encryption-provider-config-automatic-reload=true
            - --secure-port=8443
            - --authorization-mode=Node,RBAC
            - --service-cluster-ip-range=10.96.0.0/12
            - --etcd-servers=https://etcd:2379
            - --etcd-cafile=/pki/etcd-ca.crt
            - --etcd-certfile=/pki/apiserver-etcd-client.crt
            - --etcd-keyfile=/pki/apiserver-etcd-client.key
            - --client-ca-file=/pki/ca.crt
            - --tls-cert-file=/pki/apiserver.crt
            - --tls-private-key-file=/pki/apiserver.key
            - --service-account-issuer=https://kubernetes.default.svc
            - --service-account-key-file=/pki/sa.pub
            - --service-account-signing-key-file=/pki/sa.key
          readinessProbe: {httpGet: {scheme: HTTPS, port: 8443, path: /readyz}, timeoutSeconds: 15}
          volumeMounts:
            - {name: socket, mountPath: /run/kmsplugin}
            - {name: encryption, mountPath: /etc/kubernetes/enc, readOnly: true}
            - {name: pki, mountPath: /pki, readOnly: true}
      volumes:
        - {name: socket, emptyDir: {medium: Memory}}
        - {name: kmsplugin, secret: {secretName: kmsplugin, defaultMode: 0440}}
        - {name: encryption, configMap: {name: encryption}}
        - {name: pki, secret: {secretName: pki, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata:
  name: kube-apiserver
spec:
  selector: {component: kube-apiserver}
  ports: [{port: 8443}]
