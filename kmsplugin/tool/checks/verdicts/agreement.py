"""Can every live apiserver read what each of the others writes?"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts
from kmsplugin.tool.checks.verdicts import visibility
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.resources import EVERYTHING, SECRETS, Resource
from kmsplugin.tool.etcd.values import Provider
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.digest import digest

_READ_FIRST = (
    "give every apiserver the provider for decryption before any encrypts with it, and keep it until none does"
)
_SEE_NODE = "run `kmsplugin doctor` on that node"


def today(facts: Facts) -> Iterator[Finding]:
    servers = list(facts.apiservers)
    if not any(server.local and server.rules == facts.here.rules for server in servers):
        servers.append(_restarted(facts))
    yield from _unhealthy(facts.apiservers)
    yield from _pairs(facts, itertools.permutations(servers, 2))


def after_change(facts: Facts) -> Iterator[Finding]:
    others = [server for server in facts.apiservers if not server.local]
    running = [server for server in facts.apiservers if server.local]
    changed = [_restarted(facts)]
    # A new config for the daemon takes effect at once, under the file that the apiserver has loaded by then.
    changed += [
        _with_keys(server, facts.here.keys)
        for server in running
        if server.keys != facts.here.keys and server.rules != facts.here.rules
    ]
    yield from _unhealthy(others)
    # Other nodes take the key id that an apiserver shows as one that it can read, even if its provider only reads.
    for server in running:
        for key_id in {facts.key_ids.get(each, "") for each in server.key_digests.values()}:
            if server.keys and server.keys.opens(key_id) and not facts.here.keys.opens(key_id):
                message = f"apiserver {server.name} still uses {key_id}, which the new config leaves out"
                yield Finding("failed", "agree", message, "first put the new backend before the old one, and reload")
    # Until it restarts, this node's apiserver writes as it does today. It need not read what it will write then.
    yield from _pairs(facts, [*itertools.product(others + running, changed), *itertools.product(changed, others)])


def only_decrypts_more(facts: Facts) -> bool:
    """Whether the proposed change only adds providers or keys for decryption, which can hurt no other apiserver."""
    local, after = facts.local, facts.here
    if local is None or local.rules is None or after.rules is None:
        return False
    keys = local.keys or after.keys
    return (
        keys.writes == after.keys.writes
        and keys.holds <= after.keys.holds
        and all(
            local.rules.writer(each) == after.rules.writer(each)
            and set(local.rules.readers(each)) <= set(after.rules.readers(each))
            for each in resources_in(local.rules, after.rules)
        )
    )


def lacking(facts: Facts, key_id: str) -> Iterator[Finding]:
    """The other nodes that could not decrypt, or are not known to, if this node encrypted with the key from now on."""
    for server in facts.apiservers:
        if not server.local and not holds_key(facts, server, key_id):
            message = f"apiserver {server.name} " + (
                f"lacked {key_id} at its last check" if server.keys else f"is not known to have {key_id}"
            )
            fix = (
                f"run `kmsplugin key export | ssh {server.name} kmsplugin key import`, "
                f"and then `kmsplugin check` on {server.name}"
            )
            yield Finding("failed" if server.keys else "unproven", "agree", message, fix)


def holds_key(facts: Facts, server: Apiserver, key_id: str) -> bool:
    providers = [Provider(name) for name in server.key_digests] or [Provider("")]
    return any(_holds(facts, server, provider, key_id) for provider in providers)


def resources_in(*all_rules: Rules | None) -> list[Resource]:
    """One name for each set of resources that these files can tell apart."""
    named = (resource for rules in all_rules if rules for resource in rules.resources)
    return list(dict.fromkeys([SECRETS, *named, EVERYTHING]))


def _restarted(facts: Facts) -> Apiserver:
    here = facts.here
    digests = {name: digest(key_id) for name, key_id in here.plugin_key_ids.items()}
    return _with_keys(Apiserver("", "", local=True, rules=here.rules, key_digests=digests), here.keys)


def _with_keys(server: Apiserver, keys: DaemonKeys) -> Apiserver:
    ours = [provider.name for provider in server.rules.all_providers if provider.ours] if server.rules else []
    digests = {**server.key_digests, **dict.fromkeys(ours if keys.writes else (), digest(keys.writes))}
    return replace(server, name="", keys=keys, key_digests=digests)


def _called(server: Apiserver) -> str:
    return f"apiserver {server.name}" if server.name else "this node (with these files)"


def _unhealthy(servers: Iterable[Apiserver]) -> Iterator[Finding]:
    return (Finding("failed", "agree", visibility.unhealthy(each), _SEE_NODE) for each in servers if each.kms_problem)


def _pairs(facts: Facts, pairs: Iterable[tuple[Apiserver, Apiserver]]) -> Iterator[Finding]:
    if facts.api_problem:
        yield visibility.for_lack_of_sight("agree", "the apiservers were not seen")
    for writer, reader in pairs:
        if writer.rules is None or reader.rules is None:
            yield from _without_rules(writer, reader)
            continue
        for resource in resources_in(writer.rules, reader.rules):
            provider = writer.rules.writer(resource)
            match = next((each for each in reader.rules.readers(resource) if _same(each, provider)), None)
            if match is None:
                other_key = any(each.name == provider.name for each in reader.rules.readers(resource))
                lack = "has a different key by that name" if other_key else "has no such provider for them"
                message = f"{_called(writer)} stores {resource} with {provider.name}, and {_called(reader)} {lack}"
                yield Finding("failed", "agree", message, _READ_FIRST)
            elif provider.kms_v2:
                yield from _keys(facts, writer, provider, reader, match)


def _same(one: Provider, other: Provider) -> bool:
    return (one.name, one.fingerprint) == (other.name, other.fingerprint)


def _without_rules(writer: Apiserver, reader: Apiserver) -> Iterator[Finding]:
    """Nothing can be proven, but the metrics may still show a fault."""
    if reader.rules is not None:
        for kind in sorted(writer.wrote):
            if not any(each.is_of(kind) for each in reader.rules.all_providers):
                message = f"{_called(writer)} encrypts with {kind}, and {_called(reader)} has no such provider"
                yield Finding("failed", "agree", message, _READ_FIRST)
    elif writer.rules is not None and reader.address and not reader.kms_problem:
        for provider in dict.fromkeys(map(writer.rules.writer, writer.rules.resources)):
            if provider.kms_v2 and provider.name not in reader.key_digests:
                message = f"{_called(writer)} encrypts with {provider.name}, and {_called(reader)} has no such provider"
                yield Finding("failed", "agree", message, _READ_FIRST)
    unknown = writer if writer.rules is None else reader
    message = f"it is not known which providers {_called(unknown)} uses"
    yield visibility.for_lack_of_sight("agree", message)


def _keys(facts: Facts, writer: Apiserver, provider: Provider, reader: Apiserver, match: Provider) -> Iterator[Finding]:
    current = writer.key_digests.get(provider.name)
    if current is None:
        message = f"{_called(writer)} shows no key id for {provider.name}"
        yield Finding("unproven", "agree", message, _SEE_NODE)
        return
    written = {current: "encrypts with"}
    if provider.ours and writer.keys:
        for upcoming in sorted({writer.keys.writes, *writer.keys.upcoming} - {""}):
            written.setdefault(digest(upcoming), "is about to encrypt with")
    for key_digest, verb in written.items():
        key_id = facts.key_ids.get(key_digest)
        if reader.key_digests.get(provider.name) == key_digest:
            continue
        claim = f"{_called(writer)} {verb} {key_id or 'a key that this node does not know'}"
        if key_id and match.ours and _holds(facts, reader, match, key_id):
            continue
        if key_id and match.ours and reader.keys:
            when = "lacks it" if reader.local else "lacked it at its last check"
            fix = "give that node the key: import the keyring, or add the backend. Then run `kmsplugin check` on it"
            yield Finding("failed", "agree", f"{claim}, and {_called(reader)} {when}", fix, about=(key_id,))
        else:
            message = f"{claim}, and it is not known that {_called(reader)} has it"
            fix = "run `kmsplugin check` on both nodes, which records their keys, and then run it here again"
            yield Finding("unproven", "agree", message, fix, about=(key_id,) if key_id else ())


def _holds(facts: Facts, reader: Apiserver, provider: Provider, key_id: str) -> bool:
    if reader.keys and reader.keys.opens(key_id):
        return True
    wanted, theirs = keyid.parse(key_id), keyid.parse(facts.key_ids.get(reader.key_digests.get(provider.name, ""), ""))
    if wanted is None or theirs is None:
        return False
    held = {theirs.kek, *(reader.keys.holds if reader.keys and not reader.local else ())}
    return wanted.kek in held or any(wanted.kek in keks and held & keks for keks in facts.here.keys.shared)
