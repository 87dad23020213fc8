"""KEKs on a PKCS#11 token. Only the worker process loads the vendor's module."""
