# The EncryptionConfiguration of a new cluster. It has no identity provider, so no Secret is ever stored in plaintext.
# Never give it to a cluster that already has Secrets, which could then not be read. Run `kmsplugin enable` there.
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - kms:
          apiVersion: v2
          name: kmsplugin
          endpoint: unix:///run/kmsplugin/kms.sock
          timeout: 3s
