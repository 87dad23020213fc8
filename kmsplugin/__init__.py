"""A Kubernetes KMS v2 plugin. The command line and the socket are its interface; the modules are not."""

__version__ = "0.3.0"
