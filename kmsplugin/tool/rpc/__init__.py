"""Generated from proto/etcd.proto and proto/stored.proto by `make stubs`."""
