"""`reencrypt`: waits for the apiservers, rewrites, and verifies. `rotate-keys` ends with the same steps."""
