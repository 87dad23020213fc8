"""The files that take an apiserver from one provider to another: read with it, write with it, drop the old ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.document import IDENTITY, ProviderEntry, Rule, listens_at, providers_of
from kmsplugin.tool.encryption.edit import add_plugin, distinct
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals
from kmsplugin.tool.etcd import values
from kmsplugin.tool.etcd.resources import SECRETS, Resource


@dataclass(frozen=True)
class Stages:
    """The rules of stages 1, 2 and 4. Stage 1's may be impossible, which matters only with several apiservers."""

    read: list[Rule] | ConfigError
    write: list[Rule]
    drop: list[Rule]


def toward_kmsplugin(
    rules: Sequence[Rule],
    named: Sequence[Resource],
    others: Sequence[Rules],
    socket: SocketAddress,
    apiserver_options: ApiserverOptions,
) -> Stages:
    """For Secrets, the `named` resources, and whatever this file or another apiserver's encrypts."""
    rules = rules or next(filter(None, (_as_reader(each, socket) for each in others)), [])
    own = (each for rule in rules if set(map(_kind, rule.providers)) != {"identity"} for each in rule.resources)
    theirs = (each for other in others for each in other.resources if other.encrypts(each))
    chosen = distinct([*own, SECRETS, *named, *theirs])
    write = add_plugin(rules, chosen, socket, apiserver_options).rules
    drop = add_plugin(rules, chosen, socket, apiserver_options, identity=False, old_providers=False).rules
    try:
        return Stages(add_plugin(rules, chosen, socket, apiserver_options, mode="read").rules, write, drop)
    except ConfigError as error:
        return Stages(error, write, drop)


def away_from_kmsplugin(
    rules: Sequence[Rule], earlier: Sequence[Rule] | None, socket: SocketAddress, apiserver_options: ApiserverOptions
) -> Stages:
    """Back to the providers that `earlier` has for each rule's resources, or else that the rule still has."""
    stages: tuple[list[Rule], list[Rule], list[Rule]] = [], [], []
    for rule in rules:
        ours = [each for each in rule.providers if listens_at(each, socket)]
        kept = [each for each in rule.providers if each not in ours]
        offered = (
            kept
            if earlier is None
            else [p for each in _with_covered(rule.resources, earlier) for p in providers_of(earlier, each)]
        )
        back = [each for each in distinct(offered) if not listens_at(each, socket)] or [IDENTITY]
        back.sort(key=lambda provider: provider == IDENTITY)
        lists = ([*rule.providers, *back], [*back, *rule.providers], [*back, *kept]) if ours else [rule.providers] * 3
        for stage, providers in zip(stages, lists, strict=True):
            stage.append(Rule(rule.resources, tuple(distinct(providers))))
    if refusal := next(refusals(stages[0], apiserver_options), None):
        raise ConfigError(f"the apiserver would refuse a file with the earlier providers: {refusal}")
    return Stages(*stages)


def _with_covered(names: Sequence[Resource], earlier: Sequence[Rule]) -> list[Resource]:
    """A wildcard of ours may have replaced names that had providers of their own."""
    covered = (each for rule in earlier for each in rule.resources if any(name.covers(each) for name in names))
    return [*names, *covered]


def without_kmsplugin(rules: Sequence[Rule], socket: SocketAddress) -> list[Rule]:
    others = ([each for each in rule.providers if not listens_at(each, socket)] for rule in rules)
    return [Rule(rule.resources, tuple(left or [IDENTITY])) for rule, left in zip(rules, others, strict=True)]


def has_old_providers(rules: Sequence[Rule], socket: SocketAddress) -> bool:
    """Whether kmsplugin shares a rule with a provider that encrypts."""
    mixed = (rule for rule in rules if any(listens_at(each, socket) for each in rule.providers))
    return any(each != IDENTITY and not listens_at(each, socket) for rule in mixed for each in rule.providers)


def without_keys(rules: Sequence[Rule]) -> str:
    def hidden(provider: ProviderEntry) -> ProviderEntry:
        if "keys" not in provider[kind := _kind(provider)]:
            return provider
        return {kind: {"keys": [{**key, "secret": "HIDDEN"} for key in provider[kind]["keys"]]}}

    return document.dump([Rule(rule.resources, tuple(map(hidden, rule.providers))) for rule in rules]) if rules else ""


def _kind(provider: ProviderEntry) -> str:
    return next(iter(provider))


def _as_reader(other: Rules, socket: SocketAddress) -> list[Rule]:
    """For a node with no file: stage 1, with the name and the exemptions that another apiserver has."""
    name = next((each.name.removeprefix(values.KMS_V2) for each in other.all_providers if each.ours), None)
    if name is None:
        return []
    ours = {"kms": {"apiVersion": "v2", "name": name, "endpoint": socket.endpoint}}
    taken = [each for each in other.resources if any(provider.ours for provider in other.readers(each))]
    widest = tuple(each for each in taken if not any(wider != each and wider.covers(each) for wider in taken))
    exempt = [Rule((each,), (IDENTITY,)) for each in other.resources if not other.encrypts(each)]
    before = [rule for rule in exempt if any(each.covers(rule.resources[0]) for each in widest)]
    return [*before, Rule(widest, (IDENTITY, ours))]
