"""The apiserver's EncryptionConfiguration: reading one, adding kmsplugin to it, and checking it."""
