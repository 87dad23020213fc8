"""What is stored: key ids, ciphertexts and the recovery annotation. Pure functions; docs/formats.md is the spec."""
