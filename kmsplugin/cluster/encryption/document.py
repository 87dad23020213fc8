"""The file's rules, and what the apiserver makes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kmsplugin import files
from kmsplugin.address import SocketAddress
from kmsplugin.core.errors import ConfigError
from kmsplugin.store.resources import EVERYTHING, Resource

ProviderEntry = dict[str, Any]

IDENTITY: ProviderEntry = {"identity": {}}
_TYPE = "apiserver.config.k8s.io/v1", "EncryptionConfiguration"
_KINDS = ("identity", "kms", "aescbc", "aesgcm", "secretbox")


@dataclass(frozen=True)
class Rule:
    resources: tuple[Resource, ...]
    providers: tuple[ProviderEntry, ...] = field(repr=False)  # Some hold keys.


def kms_name(provider: ProviderEntry) -> str | None:
    return str(provider["kms"].get("name")) if "kms" in provider else None


def listens_at(provider: ProviderEntry, address: SocketAddress) -> bool:
    return "kms" in provider and address.is_at(SocketAddress.from_endpoint(str(provider["kms"].get("endpoint"))))


def providers_of(rules: Sequence[Rule], resource: Resource) -> list[ProviderEntry]:
    """The first writes and all read. The closest name wins, and rules that repeat a name add up."""
    for name in (resource, Resource("*", resource.group), EVERYTHING):
        if found := [provider for rule in rules if name in rule.resources for provider in rule.providers]:
            return found
    return [IDENTITY]


def refusals(rules: Sequence[Rule]) -> Iterator[str]:
    """Why the apiserver would not start with these rules."""
    earlier: list[Resource] = []
    names: set[str] = set()
    for number, rule in enumerate(rules, 1):
        for at, resource in enumerate(rule.resources):
            if mask := next((r for r in earlier if r.wild and r.covers(resource)), None):
                yield f"{resource} in rule {number} is masked by the earlier rule for {mask}"
            for other in rule.resources[:at]:
                if other.covers(resource) or resource.covers(other):
                    yield f"{other} and {resource} overlap in rule {number}"
        earlier += rule.resources
        for kms in (provider["kms"] for provider in rule.providers if "kms" in provider):
            name = str(kms.get("name"))
            if kms.get("apiVersion") == "v2":
                if name in names:
                    yield f"the provider name {name} is used twice"
                if ":" in name:
                    yield f"the provider name {name} has a colon"
                if "cachesize" in kms:
                    yield f"the provider {name} sets cachesize, which KMS v2 refuses"
            names.add(name)


def read(path: Path) -> list[Rule]:
    return parse(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    return files.read_bytes(path, _TYPE[1], ConfigError)


def parse(data: bytes, path: Path) -> list[Rule]:
    text = files.decode_text(data, path, _TYPE[1], ConfigError)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document]
        return _rules(documents)
    except yaml.YAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        tabs = "; indent with spaces, not tabs" if "\t" in text else ""
        raise ConfigError(f"{path} is not valid YAML{where}{tabs}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def dump(rules: Sequence[Rule]) -> str:
    document = {
        "apiVersion": _TYPE[0],
        "kind": _TYPE[1],
        "resources": [
            {"resources": [str(resource) for resource in rule.resources], "providers": list(rule.providers)}
            for rule in rules
        ],
    }
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=4096)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated field, of which PyYAML would keep the last: the first may hold a key."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats a field")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# The apiserver reads a key named 2024-01-01 as text, and the name is part of every stored value.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _rules(documents: list[Any]) -> list[Rule]:
    if not documents:
        raise ValueError("the file is empty; was output redirected onto it?")
    document = documents[0]
    if len(documents) > 1 or not isinstance(document, dict):
        raise ValueError("expected one YAML document")
    if (document.get("apiVersion"), document.get("kind")) not in (_TYPE, ("v1", "EncryptionConfig")):
        raise ValueError(f"expected apiVersion: {_TYPE[0]} and kind: {_TYPE[1]}")
    rules = []
    for number, rule in enumerate(_filled(document, "resources", "the file"), 1):
        names, providers = (_filled(rule, key, f"rule {number}") for key in ("resources", "providers"))
        for provider in providers:
            kind = next(iter(provider)) if isinstance(provider, dict) and len(provider) == 1 else None
            if kind not in _KINDS or not isinstance(provider[kind], dict):
                raise ValueError(
                    f"each provider in rule {number} must be one of {', '.join(_KINDS)}, with its settings "
                    "indented below it (identity takes {})"
                )
            if kind not in ("kms", "identity"):
                keys = _filled(provider[kind], "keys", f"{kind} in rule {number}")
                if not all(isinstance(key, dict) and key.get("name") and key.get("secret") for key in keys):
                    raise ValueError(f"each {kind} key in rule {number} needs a name and a secret")
        rules.append(Rule(tuple(Resource.parse(str(name)) for name in names), tuple(providers)))
    return rules


def _filled(table: Any, key: str, where: str) -> list[Any]:
    value = table.get(key) if isinstance(table, dict) else None
    if not isinstance(value, list) or not value:
        raise ValueError(f"{where} needs a list of {key}")
    return value
