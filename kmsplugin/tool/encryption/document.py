"""Reads and prints the file as kube-apiserver decodes it. `validation.py` has the rules that it then applies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from kmsplugin.daemon import files
from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config import shapes
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool import goyaml
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource

# One entry of a rule's providers, as the file has it: its kind, and that kind's settings.
ProviderEntry = dict[str, Any]

IDENTITY: ProviderEntry = {"identity": {}}
_TYPE = "apiserver.config.k8s.io/v1", "EncryptionConfiguration"
_OLD_TYPE = "v1", "EncryptionConfig"


@dataclass(frozen=True)
class Rule:
    resources: tuple[Resource, ...]
    providers: tuple[ProviderEntry, ...] = field(repr=False)  # Some hold keys.


class _Strict(msgspec.Struct, forbid_unknown_fields=True, rename="camel", omit_defaults=True):
    """To the apiserver, a field that is null is one that is left out."""


class _Key(_Strict):
    name: str | None = None
    secret: str | None = None


class _Keys(_Strict):
    keys: list[_Key] | None = None


class _Kms(_Strict):
    api_version: str | None = None
    name: str | None = None
    endpoint: str | None = None
    cachesize: int | None = None
    timeout: str | None = None


class _Provider(_Strict):
    aesgcm: _Keys | None = None
    aescbc: _Keys | None = None
    secretbox: _Keys | None = None
    identity: _Strict | None = None
    kms: _Kms | None = None


class _Rule(_Strict):
    resources: list[str | None] | None = None
    providers: list[_Provider] | None = None


class _File(_Strict):
    api_version: str
    kind: str
    resources: list[_Rule] | None = None


def kms_name(provider: ProviderEntry) -> str | None:
    return provider["kms"].get("name", "") if "kms" in provider else None


def listens_at(provider: ProviderEntry, address: SocketAddress) -> bool:
    return "kms" in provider and address.is_at(socket_of(provider["kms"].get("endpoint", "")))


def holds_keys(rules: Sequence[Rule]) -> bool:
    return any("keys" in settings for rule in rules for provider in rule.providers for settings in provider.values())


def providers_of(rules: Sequence[Rule], resource: Resource) -> list[ProviderEntry]:
    """The first writes and all read. The closest name wins, and rules that repeat a name add up."""
    for name in (resource, Resource("*", resource.group), EVERYTHING):
        if found := [provider for rule in rules if name in rule.resources for provider in rule.providers]:
            return found
    return [IDENTITY]


def read(path: Path) -> list[Rule]:
    return parse(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    return files.read_bytes(path, _TYPE[1], ConfigError, goyaml.MAX_BYTES)


def parse(data: bytes, path: Path) -> list[Rule]:
    # A file that begins with a brace is JSON to the apiserver, and gets no second chance as YAML.
    document = _json(data, path) if data.lstrip().startswith(b"{") else goyaml.load(data, path, strict=True)
    if document is None:
        raise ConfigError(f"{path}: the file is empty; was output redirected onto it?")
    if not isinstance(document, dict) or (document.get("apiVersion"), document.get("kind")) not in (_TYPE, _OLD_TYPE):
        raise ConfigError(f"{path}: expected apiVersion: {_TYPE[0]} and kind: {_TYPE[1]}")
    try:
        rules = shapes.convert(document, _File).resources or ()
        if not rules:
            raise ValueError("the file needs a list of resources")
        return [_rule(rule, number) for number, rule in enumerate(rules, 1)]
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def dump(rules: Sequence[Rule]) -> str:
    listed = [{"resources": list(map(str, rule.resources)), "providers": list(rule.providers)} for rule in rules]
    return goyaml.dump({"apiVersion": _TYPE[0], "kind": _TYPE[1], "resources": listed})


def _rule(rule: _Rule, number: int) -> Rule:
    if not rule.resources or not rule.providers:
        raise ValueError(f"rule {number} needs a list of {'providers' if rule.resources else 'resources'}")
    if "*" in rule.resources:
        raise ValueError("a bare * is no resource; write '*.*' for all, or '*.' for the core group")
    providers = tuple(msgspec.to_builtins(rule.providers))
    if any(len(provider) != 1 for provider in providers):
        raise ValueError(
            f"each provider in rule {number} must be one of {', '.join(_Provider.__struct_fields__)}, with its "
            "settings indented below it (identity takes {})"
        )
    return Rule(tuple(Resource.named(name or "") for name in rule.resources), providers)


def _json(data: bytes, path: Path) -> object:
    def refuse(_: str) -> NoReturn:
        raise ValueError("it has a number that JSON does not allow")

    try:
        text = data.decode(errors="replace")
        return json.loads(text, object_pairs_hook=files.without_repeats, parse_constant=refuse)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} begins with a brace, but is not valid JSON at line {error.lineno}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested more than {goyaml.MAX_DEPTH} deep") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
