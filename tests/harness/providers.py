"""EncryptionConfigurations, written by hand."""

import yaml

SECRET = "c2VjcmV0LWtleS1vZi0zMi1ieXRlcy1mb3ItdGVzdHM="


AESCBC = {"aescbc": {"keys": [{"name": "key1", "secret": SECRET}]}}


def kms(name, socket):
    return {"kms": {"apiVersion": "v2", "name": name, "endpoint": f"unix://{socket}", "timeout": "3s"}}


def document(*rules):
    head = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    rules = [{"resources": names.split(), "providers": list(providers)} for names, *providers in rules]
    return yaml.safe_dump(head | {"resources": rules})
