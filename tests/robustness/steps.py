"""The random steps. Each is given the world, a node, and a number that picks among its variants."""

import json
import signal

from tests.harness.plugin import cli

OPERATOR, SLIP, FAULT = {}, {}, {}  # Each step by its name, with its weight.


def step(kind, weight):
    return lambda take: kind.setdefault(take.__name__, (take, weight))


def some_nodes(world, node, number):
    """This node alone, or all three at once."""
    return world.nodes if number % 2 else [node]


@step(OPERATOR, 1)
def enable(world, node, number):
    for each in some_nodes(world, node, number):
        world.begin(each, "enable")


@step(OPERATOR, 0.3)
def disable(world, node, number):
    for each in some_nodes(world, node, number):
        world.begin(each, "disable")


@step(OPERATOR, 2)
def migrate(world, node, number):
    goal = ("local", "vault")[number // 2 % 2]
    for each in some_nodes(world, node, number):
        world.begin(each, "migrate", "--to", each.plugin.folder / f"{goal}.toml")


@step(OPERATOR, 3)
def rotate_keys(world, node, number):
    flags = ("--if-older-than", "30s") if number // 2 % 2 else ()
    for each in some_nodes(world, node, number):
        world.begin(each, "rotate-keys", *flags)


@step(OPERATOR, 0.3)
def give_up(world, node, number):
    world.begin(node, "rotate-keys", "--give-up")


@step(OPERATOR, 2)
def reencrypt(world, node, number):
    world.begin(node, "reencrypt")


@step(OPERATOR, 4)
def key_rotate(world, node, number):
    world.begin(node, "key", "rotate", *(["--stage"] if number % 2 else []))


@step(OPERATOR, 2)
def key_activate(world, node, number):
    world.begin(node, "key", "activate")


@step(OPERATOR, 5)
def key_import(world, node, number):
    world.begin(node, "key", "import", world.export(world.nodes[number % 3]))


@step(OPERATOR, 3)
def key_retire(world, node, number):
    listed = json.loads(cli("key", "list", "--json", "--config", node.plugin.config, code=None).stdout)
    versions = [key["version"] for backend in listed.get("backends", ())[:1] for key in backend["keys"]] or [1]
    world.begin(node, "key", "retire", str(versions[number % len(versions)]))


@step(OPERATOR, 0.7)
def key_init(world, node, number):
    world.begin(node, "key", "init")


@step(OPERATOR, 0.5)
def scrub(world, node, number):
    world.begin(world.nodes[0], "scrub")


@step(OPERATOR, 3)
def check(world, node, number):
    """It leaves this node's record, on which the other commands' guards rely."""
    world.begin(node, "check")


@step(OPERATOR, 3)
def back_up(world, node, number):
    world.back_up()


@step(SLIP, 3)
def put_an_old_config_back(world, node, number):
    older = world.configs[node]
    node.plugin.config.write_bytes(older[number % len(older)])
    node.plugin.process.signal(signal.SIGHUP)


@step(SLIP, 3)
def import_a_stale_keyring(world, node, number):
    world.begin(node, "key", "import", world.first_export)


@step(FAULT, 5)
def kill_a_command(world, node, number):
    if world.commands:
        world.commands[number % len(world.commands)].process.kill()


@step(FAULT, 3)
def kill_a_daemon(world, node, number):
    """systemd starts it again."""
    world.start_daemon(node)


@step(FAULT, 1)
def kill_an_apiserver(world, node, number):
    node.start_pod("kube-apiserver", wait=False)


@step(FAULT, 1)
def take_a_node_away(world, node, number):
    world.switch_off(node)


@step(FAULT, 4)
def bring_the_nodes_back(world, node, number):
    for each in world.nodes:
        world.bring_back(each)


@step(FAULT, 4)
def seal_or_unseal_vault(world, node, number):
    if number % 3 == 0 and not world.vault.request("GET", "sys/seal-status")["sealed"]:
        world.vault.seal()
    else:
        world.vault.unseal()


@step(FAULT, 1.5)
def delete_a_keyring(world, node, number):
    """Only while the other two have theirs."""
    if all(each.plugin.keyring.exists() for each in world.nodes):
        node.plugin.keyring.unlink()


@step(FAULT, 0.7)
def restore_a_snapshot(world, node, number):
    recent = world.backups[-3:]
    world.restore(recent[number % len(recent)])
