"""An operator who does what the first finding says, and nothing else."""

import json
import re
import shutil
import signal

# Commands that the advice gives for every node, or that wait until every node has run them.
_ON_EVERY_NODE = re.compile(r"kmsplugin (enable|disable|migrate|rotate-keys)\b")


def first_finding(node, command):
    """The message and the fix of the root cause that `doctor` or `check` names. None if it passes."""
    said = json.loads(node.run(command, "--json", code=None).stdout)
    if said["ok"]:
        return None
    if "error" in said:
        return said["error"], said["error"]
    first = next(each for each in said["findings"] if each.get("level", each.get("status")) not in ("ok", "proven"))
    return (first["message"], first["mend"]) if command == "doctor" else (first["evidence"], first["cure"])


def follow(world, node, message, fix):
    world.note(f"  advice on {node.name}: {message[:300]}; {fix[:300]}")
    commands = re.findall("`([^`]*)`", fix)
    if "put its backend back in the config" in fix:
        _add_the_other_backend(node)
    elif re.search("[Pp]ut the earlier config back", fix):
        _put_the_running_config_back(world, node)
    elif "give that node the key" in fix or "give it that key" in fix:
        _share_keyrings(world)
    elif "so start it" in fix or "restart the apiserver" in fix or "restart it" in fix or "bring it back" in fix:
        node.start_pod("kube-apiserver", wait=False)
        world.await_apiservers()
    elif commands and commands[0].startswith("systemctl start"):
        world.start_daemon(node)
    elif commands and commands[0].startswith("systemctl reload"):
        node.plugin.process.signal(signal.SIGHUP)
    elif commands and _ON_EVERY_NODE.match(commands[0]):
        _run_everywhere(world, node, commands[0])
    elif commands:
        fill = {"BACKUP": newest_keyring(world), "OLD_FILE": f"{node.etc}/enc/encryption.yaml.before-kmsplugin"}
        node.follow(fix, commands[0], fill=fill, env=world.vault.env, code=None)
        if "restart this node's apiserver" in fix:
            node.start_pod("kube-apiserver", wait=False)
            world.await_apiservers()


def _run_everywhere(world, adviser, command):
    for node in world.nodes:
        words = command.replace("BACKUP", str(newest_keyring(world))).split()[1:]
        # A node that has not begun the migration does not know its goal.
        goal = re.search(
            r'migrating_to = ".*/(\w+\.toml)"', "".join(each.plugin.config.read_text() for each in world.nodes)
        )
        if words[0] == "migrate" and goal and goal[1] != "config.toml":
            words += ["--to", node.plugin.folder / goal[1]]
        world.begin(node, *words)
    world.await_commands(300)
    world.interrupt_commands()


def newest_keyring(world):
    """The export of the node that has the newest key."""

    def newest(path):
        return max((key["version"] for key in json.loads(path.read_text() or "{}").get("keys", ())), default=0)

    return max(map(world.export, world.nodes), key=newest)


def _share_keyrings(world):
    for node in world.nodes:
        node.run("key", "import", newest_keyring(world), "--keyring", node.plugin.keyring, code=None)


def _add_the_other_backend(node):
    first = re.search('type = "(local|vault)"', node.plugin.config.read_text())[1]
    shutil.copy(
        node.plugin.folder / ("local-vault.toml" if first == "local" else "vault-local.toml"), node.plugin.config
    )
    node.plugin.process.signal(signal.SIGHUP)


def _put_the_running_config_back(world, node):
    """The operator tries the earlier ones in turn, until the daemon says that it runs the file."""
    for config in reversed(list(world.configs[node])):
        node.plugin.config.write_bytes(config)
        if "is not running" not in node.run("doctor", code=None).stdout:
            break
    node.plugin.process.signal(signal.SIGHUP)
