"""`rotate-keys`: adds a key, waits for every apiserver, rewrites, and verifies."""
