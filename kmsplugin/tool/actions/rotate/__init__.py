"""`rotate-keys`: adds a key, waits for every apiserver, rewrites, and verifies.

`steps` chooses what to do, and `change` does it. Where several nodes each have a keyring, `exchange_steps` and
`exchange` first bring the new key to all of them.
"""
