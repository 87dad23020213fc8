"""Stored objects: reading them from a live etcd, telling what protects each, and decrypting them."""
