"""KEKs in a file on the node."""
