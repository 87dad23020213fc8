# Rotates the key of the cluster in apiserver.yaml when it is due, and rewrites what is under an old one.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kmsplugin-rotate
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
          # The command cannot reach the socket in the apiserver's pod, so it has a daemon of its own on the same key.
          initContainers:
            - name: kmsplugin
              image: localhost/kmsplugin:0.3.0
              restartPolicy: Always
              securityContext: &confined {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              startupProbe: {exec: {command: [kmsplugin, status]}, periodSeconds: 5, timeoutSeconds: 60, failureThreshold: 120}
              volumeMounts:
                - {name: socket, mountPath: /run/kmsplugin}
                - {name: kmsplugin, mountPath: /etc/kmsplugin, readOnly: true}
          containers:
            - name: rotate
              image: localhost/kmsplugin:0.3.0
              securityContext: *confined
              args:
                - rotate-keys
                - --all
                - --if-older-than=90d
                - --wait=30m
                - --kubeconfig=/kubeconfig/kubeconfig
                - --encryption-config=/etc/kubernetes/enc/encryption.yaml
                - --etcd=https://etcd:2379
                - --cacert=/pki/etcd-ca.crt
                - --cert=/pki/apiserver-etcd-client.crt
                - --key=/pki/apiserver-etcd-client.key
              volumeMounts:
                - {name: socket, mountPath: /run/kmsplugin}
                - {name: kmsplugin, mountPath: /etc/kmsplugin, readOnly: true}
                - {name: encryption, mountPath: /etc/kubernetes/enc, readOnly: true}
                - {name: kubeconfig, mountPath: /kubeconfig, readOnly: true}
                - {name: pki, mountPath: /pki, readOnly: true}
          volumes:
            - {name: socket, emptyDir: {medium: Memory}}
            # The apiserver's pod does not get the second Secret, with the Vault login that may rotate the key.
            - name: kmsplugin
              projected:
                defaultMode: 0440
                sources: [{secret: {name: kmsplugin}}, {secret: {name: kmsplugin-operator}}]
            - {name: encryption, configMap: {name: encryption}}
            - {name: kubeconfig, secret: {secretName: kubeconfig, defaultMode: 0440}}
            - name: pki
              secret:
                secretName: pki
                defaultMode: 0440
                items:
                  - {key: etcd-ca.crt, path: etcd-ca.crt}
                  - {key: apiserver-etcd-client.crt, path: apiserver-etcd-client.crt}
                  - {key: apiserver-etcd-client.key, path: apiserver-etcd-client.key}
