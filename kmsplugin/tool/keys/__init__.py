"""Making, listing, copying, sealing, splitting and retiring keys."""
