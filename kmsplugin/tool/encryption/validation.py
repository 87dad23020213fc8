"""Why kube-apiserver would refuse to start with a set of rules. The tests hold this to the real one's verdicts."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from kmsplugin.daemon.errors import quoted
from kmsplugin.tool.encryption.document import Rule
from kmsplugin.tool.encryption.endpoint import endpoint_path
from kmsplugin.tool.etcd.resources import Resource

_KEY_SIZES = {"aescbc": (16, 24, 32), "aesgcm": (16, 24, 32), "secretbox": (32,)}
_NO_API = ("apiserveripinfo", "serviceipallocations", "servicenodeportallocations")
_NANOSECONDS = {"ns": 1, "us": 10**3, "\u00b5s": 10**3, "\u03bcs": 10**3, "ms": 10**6, "s": 10**9}
_NANOSECONDS |= {"m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = rf"([0-9]{{1,30}}(?:\.[0-9]{{0,30}})?|\.[0-9]{{1,30}})({'|'.join(_NANOSECONDS)})"
MAX_NAMES = 2000


@dataclass(frozen=True)
class ApiserverOptions:
    """The apiserver's flags that change which files it takes. Both are off unless it is given them."""

    kms_v1: bool = False
    reloads: bool = False


def refusals(rules: Sequence[Rule], apiserver_options: ApiserverOptions) -> Iterator[str]:
    if sum(len(rule.resources) + len(rule.providers) for rule in rules) > MAX_NAMES:
        yield f"it lists more than {MAX_NAMES} resources and providers, which is past kmsplugin's own limit"
        return
    wildcards: list[Resource] = []
    names: set[str] = set()
    for number, rule in enumerate(rules, 1):
        for at, resource in enumerate(rule.resources):
            yield from _name_refusals(resource)
            if mask := next((each for each in wildcards if each.covers(resource)), None):
                yield f"{resource} in rule {number} is masked by the earlier rule for {mask}; put it before that"
            for other in rule.resources[:at]:
                if other.covers(resource) or resource.covers(other):
                    yield f"{other} and {resource} overlap in rule {number}"
        wildcards += [resource for resource in rule.resources if resource.wild]
        for kind, settings in (item for provider in rule.providers for item in provider.items()):
            if kind == "kms":
                yield from _kms_refusals(settings, names, apiserver_options)
                names.add(settings.get("name", ""))
            elif kind != "identity":
                yield from _key_refusals(kind, settings.get("keys", ()), number)


def secret_of(key: dict[str, str]) -> bytes:
    """Raises ValueError. As in Go, line ends are passed over, and the padding must be exact."""
    text = re.sub("[\r\n]", "", key.get("secret", ""))
    if len(text) % 4 or not re.fullmatch(r"[A-Za-z0-9+/]*={0,2}", text):
        raise ValueError
    return base64.b64decode(text)


def _name_refusals(resource: Resource) -> Iterator[str]:
    name = str(resource)
    if name != name.lower():
        yield f"the resource {quoted(name)} must be in lower case"
    elif resource.group == "events.k8s.io":
        yield f"{name} cannot be named, since those are stored as events; write events"
    elif resource.group == "extensions":
        yield f"{name} is in the group extensions, which is gone; name the resource's present group"
    elif resource.group == "*" and not resource.wild:
        yield f"{name} cannot be named: a wildcard group needs a wildcard resource, as in '*.*'"
    elif name in _NO_API:
        yield f"{name} is no resource of the API, and cannot be encrypted"


def _key_refusals(kind: str, keys: Sequence[dict[str, str]], number: int) -> Iterator[str]:
    if not keys:
        yield f"{kind} in rule {number} needs a list of keys"
    for at, key in enumerate(keys, 1):
        which = f"{kind} key {at} in rule {number}"
        if not key.get("name") or not key.get("secret"):
            yield f"{which} needs a name and a secret"
            continue
        try:
            size = len(secret_of(key))
        except ValueError:
            variable = "; the apiserver fills in no variables" if "$" in key["secret"] else ""
            yield f"the secret of {which} is not base64{variable}"
            continue
        if size not in _KEY_SIZES[kind]:
            yield f"the secret of {which} has {size} bytes, and must have {' or '.join(map(str, _KEY_SIZES[kind]))}"


def _kms_refusals(kms: dict[str, Any], earlier: set[str], apiserver_options: ApiserverOptions) -> Iterator[str]:
    name, version = kms.get("name", ""), kms.get("apiVersion") or "v1"
    provider = f"the provider {quoted(name)[1:-1]}"
    if not name:
        yield "a kms provider has no name"
    if name in earlier and (version != "v1" or apiserver_options.reloads):
        yield f"the provider name {quoted(name)[1:-1]} is used twice"
    if endpoint_path(kms.get("endpoint", "")) is None:
        yield f"{provider} needs an endpoint such as unix:///run/kmsplugin/kms.sock"
    if not _positive_duration(kms.get("timeout", "3s")):
        yield f"{provider} needs a timeout above zero and with a unit, such as 3s"
    if version == "v2":
        if ":" in name:
            yield f"the provider name {quoted(name)[1:-1]} has a colon"
        if "cachesize" in kms:
            yield f"{provider} sets cachesize, which KMS v2 refuses"
    elif version != "v1":
        yield f"{provider} needs apiVersion: v2"
    elif not apiserver_options.kms_v1:
        yield (
            f"{provider} lacks apiVersion: v2, and KMS v1 needs --feature-gates=KMSv1=true, which was not found in "
            "the apiserver's settings (see --apiserver-manifest)"
        )
    elif not 0 < abs(kms.get("cachesize", 1)) < 2**31:
        yield f"{provider} needs a cachesize other than 0"


def _positive_duration(text: str) -> bool:
    if not re.fullmatch(rf"\+?(?:{_DURATION_PART})+", text):
        return False
    parts = re.findall(_DURATION_PART, text)
    return 0 < sum(int(Fraction(f"0{number}".rstrip(".")) * _NANOSECONDS[unit]) for number, unit in parts) < 2**63
