"""The key service, its cache and each backend's state. No gRPC and no I/O."""
