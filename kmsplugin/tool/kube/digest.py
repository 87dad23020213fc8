"""The form in which apiservers and the records in the Lease name a key id or a host."""

import hashlib


def digest(text: str) -> str:
    """How an apiserver's metrics show a key id or the name of its Lease."""
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()
