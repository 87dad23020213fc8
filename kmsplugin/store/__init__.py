"""Stored objects: scanning them, telling what protects each, and opening them."""
