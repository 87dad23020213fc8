"""`migrate` on one node, with a real apiserver. tests/integration/rollout has it on three."""

import contextlib
import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.tool.actions.migrate.configs import ConfigFiles
from tests.harness.cluster import follow
from tests.harness.kube import SECRETS, contents
from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import Process, free_port, repeating, require_root, tool
from tests.integration.cluster.test_apiserver import config_for
from tests.integration.rollout.test_enable import kill_once

pytestmark = pytest.mark.first


def goal(node, *backends, **settings):
    return "--to", node.plugin.draft(*backends, **settings)


def new_keyring(node):
    node.plugin.run("key", "init", "--keyring", keyring := node.plugin.folder / "new.json")
    (node.plugin.folder / "new.recovery.pem").unlink(missing_ok=True)
    return {"type": "local", "keyring": keyring}


def assert_survives_restarts(node, *names):
    node.plugin.restart()
    node.api.start()
    assert all(map(node.reads, names)) and not node.check()


@contextlib.contextmanager
def traffic(node):
    """Writes and lists Secrets all the while. No request may fail."""
    replies = []

    def write_and_list():
        secret = {"metadata": {"generateName": "load-"}}
        replies.append(node.api.request("POST", SECRETS.format("default"), secret))
        replies.append(node.api.request("GET", SECRETS.format("default")))

    with repeating(write_and_list, pause=0.3):
        yield
    assert replies and [reply.text for reply in replies if not reply.ok] == []


@pytest.mark.parametrize(
    "way",
    [
        ("local", "vault"),
        pytest.param(("vault", "pkcs11", "local"), marks=pytest.mark.rollout),
        pytest.param(("local", "pkcs11", "vault", "local"), marks=pytest.mark.rollout),
    ],
    ids=" to ".join,
)
def test_no_request_fails_in_a_move_between_backends(plugin, new_cluster, transit, softhsm, way):
    backends = {"local": plugin.local, "vault": transit.backend(), "pkcs11": softhsm.backend()}
    for kind in ("local", "pkcs11"):
        plugin.configure(backends[kind]).run("key", "init", *(["--no-recovery-key"] if kind == "local" else []))
    (node,) = new_cluster(1, config_for, backend=backends[way[0]])
    node.api.add_secret("one")
    earlier = []
    for source, target in itertools.pairwise(way):
        to, before = goal(node, backends[target]), node.plugin.config.read_bytes()
        with to[1].open("a") as file:
            file.write("# A comment of the operator's.\r\n")
        planned = node.run("migrate", *to, "--dry-run").stdout
        assert all(f"Stage {stage}: " in planned for stage in (1, 2, 3, 4)) and "would rewrite secrets" in planned
        assert node.plugin.config.read_bytes() == before
        with traffic(node):
            assert "Done" in node.run("migrate", *to).stdout
        assert node.plugin.config.read_bytes() == to[1].read_bytes()
        earlier.append(before)
        assert [path.read_bytes() for path in sorted(node.plugin.folder.glob("*.before-migrate*"))] == earlier
        evidence = node.plugin.json("check", *node.reach)
        assert all(key_id.startswith(target) for key_id in evidence["key_ids"]), source
        assert "Stage" not in node.run("migrate", *to).stderr
    assert_survives_restarts(node, "one")


@pytest.mark.slow
def test_a_config_that_does_not_work_changes_nothing(new_cluster, transit, folder):
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    before, other = node.plugin.config.read_bytes(), new_keyring(node)

    def refusal(*flags, code=1):
        done = node.run("migrate", *flags, code=code)
        assert node.plugin.config.read_bytes() == before and not node.plugin.json("status")["migrating"]
        assert not list(node.plugin.folder.glob("config.toml.*"))
        return done.stderr + done.stdout

    assert "moves the socket" in refusal(*goal(node, other, socket=folder / "other.sock"), code=2)
    assert "unknown setting" in refusal(*goal(node, other, sokcet="x"), code=2)
    (folder / "elsewhere.toml").write_bytes(goal(node, {"type": "local", "keyring": "new.json"})[1].read_bytes())
    assert "relative paths" in refusal("--to", folder / "elsewhere.toml", code=2)
    missing = refusal(*goal(node, {"type": "local", "keyring": folder / "absent.json"}))
    node.follow(missing, "key init --config")
    transit.grant(deny=["encrypt"])
    assert "may not update" in refusal(*goal(node, transit.backend()))

    # The operator can read this keyring, and the daemon cannot.
    require_root()
    other["keyring"].chmod(0)
    node.plugin.restart(command=[tool("setpriv"), "--bounding-set=-dac_override,-dac_read_search", COMMAND])
    assert "Permission denied" in refusal(*goal(node, other))

    # A config that was edited by hand, and not loaded, would be loaded with none of the old keys.
    other["keyring"].chmod(0o600)
    before = node.plugin.configure(other).config.read_bytes()
    assert "name the new one with --to" in refusal(code=3)
    assert node.plugin.status().key_id in str(node.plugin.json("status")["backends"]) and node.reads("one")


@pytest.mark.rollout
def test_killed_at_each_stage_it_leaves_a_cluster_that_restarts_and_goes_on(new_cluster, transit, folder):
    public = cli("recovery-key", folder / "key.pem").stdout.strip()
    (node,) = new_cluster(1, config_for)
    node.api.add_secrets([f"s{number}" for number in range(300)])
    to = goal(node, transit.backend(), key_hierarchy=True, recovery_public_key=public)
    command = [COMMAND, "migrate", "--config", node.plugin.config, *to, *node.reach]

    # The first kill falls between the write of a config and its reload.
    process, before = Process(command, folder / "1.log"), node.plugin.config.read_bytes()
    process.wait_until(lambda: node.plugin.config.read_bytes() != before, "it wrote a config", pause=0.001)
    process.kill()
    for stage in (2, 3, 4):
        assert len(node.api.secrets()) == 300
        process = Process(command, folder / f"{stage}.log")
        if stage == 2:
            # Its line comes before the change, and it may not have to wait for the apiserver afterwards.
            process.wait_until(lambda: node.plugin.status().key_id.startswith("vault:"), "the switch", seconds=200)
        kill_once(process, f"Stage {stage}")
        if stage == 3:
            assert "migration has not ended" in node.plugin.run("status").stdout
        node.plugin.restart()
    # It remembers where it was going.
    node.run("migrate")
    assert node.plugin.config.read_bytes() == to[1].read_bytes()
    node.plugin.run("verify", "--recovery-key", folder / "key.pem")

    # The same key under other settings, and back from the hierarchy.
    node.run("migrate", *goal(node, transit.backend(timeout="5s"), recovery_public_key=public))
    assert "+h" not in node.plugin.status().key_id
    assert_survives_restarts(node, "s0")


@pytest.mark.parametrize("shares", [False, pytest.param(True, marks=pytest.mark.rollout)])
def test_a_lost_kek_is_recovered_while_the_apiserver_is_unready(new_cluster, transit, folder, shares):
    public = cli("recovery-key", folder / "key", *(("--shares", "2/3", "--post-quantum") * shares)).stdout.strip()
    cli("recovery-key", folder / "wrong")
    keys = [word for name in (("key.1", "key.3") if shares else ("key",)) for word in ("--recovery-key", folder / name)]
    (node,) = new_cluster(
        1, lambda plugin: plugin.reload(recovery_public_key=public) and config_for(plugin), backend=transit.backend()
    )
    node.api.add_secret("one")
    transit.delete()
    node.plugin.restart(healthy=False)
    node.api.start(ready=False)
    assert not node.reads("one")
    to = goal(node, new_keyring(node))
    assert f"recovery key {public[-8:]}" in node.run("migrate", *to, "--recovery-key", folder / "wrong", code=1).stderr

    node.run("migrate", *to, *keys)
    status = node.plugin.json("status")
    assert [each["name"] for each in status["backends"]] == ["local"] and not status["warnings"]
    assert not [path for path in node.plugin.folder.iterdir() if path.is_file() and "PRIVATE KEY" in path.read_text()]
    assert_survives_restarts(node, "one")


def test_a_running_daemon_rescues_the_data_of_a_deleted_keyring(new_cluster):
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    node.plugin.keyring.unlink()
    node.plugin.wait_for_state("failed")
    assert "docs/migration.md#a-deleted-keyring" in node.plugin.run("key", "init", code=1).stderr
    # Only the daemon has the DEK now.
    node.api.start(ready=False)
    node.run("migrate", *goal(node, new_keyring(node)))
    assert_survives_restarts(node, "one")


@pytest.mark.rollout
def test_with_its_keyring_lost_and_no_daemon_it_writes_a_config_that_starts(new_cluster, folder):
    public = cli("recovery-key", folder / "key").stdout.strip()
    (node,) = new_cluster(1, lambda plugin: plugin.reload(recovery_public_key=public) and config_for(plugin))
    node.api.add_secret("one")
    flags = (*goal(node, new_keyring(node)), "--recovery-key", folder / "key")
    node.plugin.kill()
    node.plugin.keyring.unlink()
    node.api.start(ready=False)
    assert "systemctl start kmsplugin" in node.run("migrate", *flags, code=3).stdout
    node.plugin.start()
    node.run("migrate", *flags)
    assert_survives_restarts(node, "one")


def test_a_retired_vault_version_is_listed_and_its_objects_say_how_to_bring_it_back(plugin, transit, vault, etcd):
    etcd.store("/registry/secrets/default/one", plugin.configure(transit.backend()).start().encrypt())
    transit.rotate()
    vault.write(f"{transit.path}/config", min_decryption_version=2)
    assert re.search(f"vault:{transit.name}:v1 .* retired", plugin.run("key", "list").stdout)
    assert plugin.json("key", "list")["retired_versions"] == {f"vault:{transit.name}": [1]}
    follow(plugin.run("verify", *etcd.flags, code=1).stdout, "vault write", env=vault.env)
    assert not plugin.json("verify", *etcd.flags, code=1)["resources"][0]["unopenable"]


@pytest.mark.rollout
def test_two_nodes_that_each_made_a_keyring_end_up_with_one(new_cluster, folder):
    chosen, other = new_cluster(2, config_for)
    other.plugin.kill()
    other.plugin.keyring.unlink()
    other.plugin.start("--init")
    other.api.start()
    other.api.add_secret("theirs")
    chosen.api.add_secret("ours")
    assert "docs/migration.md#two-keyrings" in other.plugin.run("key", "import", chosen.plugin.keyring, code=1).stderr

    to = goal(other, {"type": "local", "keyring": folder / "new.json"})
    cli("key", "import", chosen.plugin.keyring, "--config", to[1])
    with ThreadPoolExecutor() as pool:
        flags = {chosen: ("--keyring", other.plugin.keyring), other: to}
        list(pool.map(lambda node: node.run("migrate", *flags[node], "--wait", "3m"), flags))
    for node in flags:
        node.plugin.restart()
        assert node.api.secrets() == contents("ours", "theirs")


def test_it_leaves_no_object_less_protected_and_no_file_of_the_users_changed(new_cluster, transit, etcd, folder):
    public = cli("recovery-key", folder / "key.pem").stdout.strip()
    metrics = f"127.0.0.1:{free_port()}"
    (node,) = new_cluster(1, lambda plugin: plugin.reload(recovery_public_key=public) and config_for(plugin))
    plugin, encrypting = node.plugin, node.api.encryption_config.read_text()
    plugin.reload(metrics_address=metrics)
    node.api.add_secret("one")
    etcd.plant_secrets(["plain"])

    def files():
        return {path.name: path.read_bytes() for path in plugin.folder.glob("*.toml*")}

    def refusal(*flags):
        before, said = files(), node.run("migrate", *flags, code=3).stdout
        assert files() == before and etcd.values("/registry/secrets/default/one") == stored
        return said

    stored = etcd.values("/registry/secrets/default/one")
    to = plugin.draft(transit.backend(), recovery_public_key=None, metrics_address=None)
    line = re.search("`(recovery_public_key = .*)`", refusal("--to", to))[1]
    assert "Stage 2" in node.run("migrate", "--to", to, "--no-recovery-key", "--dry-run").stdout
    # This is the name under which the daemon tries a config.
    to = to.rename(plugin.folder / "config.toml.next")
    to.write_text(f"{line}\n{to.read_text()}")
    before = files()
    assert f'metrics_address: "{metrics}" -> not set' in node.run("migrate", "--to", to, "--dry-run").stdout
    assert files() == before

    node.api.encryption_config.write_text(config_for(plugin, "--off"))
    assert "`kmsplugin enable`" in refusal("--to", to)
    assert "would decrypt" in node.run("reencrypt", code=1).stderr
    node.api.encryption_config.write_text(encrypting)

    said = node.run("migrate", "--to", to).stderr
    assert "metrics_address: " in said and "`kmsplugin scrub`" in said
    assert to.read_bytes() == plugin.config.read_bytes()
    assert all(b"vault:" in value for value in etcd.values("/registry/secrets/default/").values())
    plugin.run("verify", "--recovery-key", folder / "key.pem")
    assert "rename that file" in node.run("migrate", "--to", f"{plugin.config}.before-migrate", code=2).stderr


def test_no_key_is_dropped_that_another_node_encrypts_with(new_cluster):
    one, two = new_cluster(2, config_for)
    older = shutil.copy(one.plugin.keyring, one.plugin.folder / "older.json")
    two.plugin.run("key", "rotate", "--force")
    one.plugin.run("key", "import", two.plugin.keyring)
    two.check(code=None)
    before, to = one.plugin.config.read_bytes(), goal(one, {"type": "local", "keyring": older})
    refusal = one.run("migrate", *to, code=3).stdout
    assert "lacks local:v2" in refusal and one.plugin.config.read_bytes() == before
    one.follow(refusal, "key export", fill={"NEW_CONFIG": to[1]})
    assert "Stage 2" in one.run("migrate", *to, "--dry-run").stdout


def test_a_second_migration_keeps_the_first_ones_config_too(daemon):
    earlier = []
    for level in ("debug", "warning"):
        earlier.append(daemon.config.read_bytes())
        files = ConfigFiles(ConfigSource(daemon.config), daemon.draft(log_level=level))
        files.install(files.goal)
    assert [path.read_bytes() for path in sorted(daemon.folder.glob("*.before-migrate*"))] == earlier
