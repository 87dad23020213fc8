"""The Kubernetes API, called with the operator's rights."""
