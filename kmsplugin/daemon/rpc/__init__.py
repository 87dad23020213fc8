"""Generated from proto/kms.proto and proto/admin.proto by `make stubs`."""
