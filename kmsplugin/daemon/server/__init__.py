"""The daemon: its socket, gRPC services, logs, metrics and signals."""
