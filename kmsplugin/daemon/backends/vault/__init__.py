"""KEKs in Vault's transit engine."""
