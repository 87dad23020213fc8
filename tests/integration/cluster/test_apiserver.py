"""Real apiservers encrypt through the daemon."""

import pytest

from tests.harness.kube import TOKENS, content, contents
from tests.harness.plugin import cli
from tests.harness.vault import TransitKey

BOTH = ("--resource", "secrets", "--resource", "tokens.example.com")


def config_for(plugin, *flags):
    return plugin.run("encryption-config", *flags).stdout


def test_secrets_and_custom_resources_survive_a_hot_rotation_and_a_kill(daemon, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon, *BOTH))
    api.add_token_crd()
    api.add_secret("before")
    api.add_token("before")
    pids, old = (daemon.process.pid, api.process.pid), daemon.status().key_id
    new = daemon.json("key", "rotate", *api.kubeconfig())["key"]["id"]
    api.wait_for_key(new)
    api.add_secret("after")
    api.add_token("after")
    assert pids == (daemon.process.pid, api.process.pid)

    stored = etcd.values("/registry/secrets/default/") | etcd.values("/registry/example.com/")
    assert len(stored) == 4
    for key, value in stored.items():
        assert value.startswith(b"k8s:enc:kms:v2:kmsplugin:") and b"the-plain-content" not in value
        assert (new if key.endswith("after") else old).encode() in value

    api.kill()
    daemon.restart()
    assert api.start().secrets() == contents("before", "after")
    assert [token["value"] for token in api.send("GET", TOKENS)["items"]] == [content("after"), content("before")]


@pytest.mark.slow
def test_a_live_cluster_moves_from_local_to_vault_to_an_hsm(daemon, transit, softhsm, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon))
    pid, names, backends = api.process.pid, [], [daemon.local]

    def write_and_read():
        api.wait_for_key(daemon.status().key_id)
        names.append(f"secret-{len(names)}")
        api.add_secret(names[-1])
        assert api.secrets() == contents(*names)

    softhsm.make_aes("kek")
    for backend, rights in ((None, ()), (transit.backend(), transit.operator()), (softhsm.backend(), ())):
        if backend:
            backends.insert(0, backend)
            daemon.reload(*backends)
        write_and_read()
        daemon.run("key", "rotate", *rights, *api.kubeconfig())
        write_and_read()
    assert api.process.pid == pid
    values = etcd.values("/registry/secrets/default/").values()
    starts = [f"{name}:v{version}:" for name in ("local", f"vault:{transit.name}", "pkcs11:kek") for version in (1, 2)]
    assert all(start.encode() in value for start, value in zip(starts, values, strict=True))

    api.kill()
    daemon.restart()
    assert api.start().secrets() == contents(*names)


def test_two_apiservers_ride_out_a_vault_outage_and_a_restart_in_it(new_plugin, transit, relay, new_apiserver):
    nodes = [new_plugin().configure(transit.backend(address=relay.url), key_hierarchy=True).start() for _ in range(2)]
    one, two = (new_apiserver(config_for(node), host=f"node-{at}") for at, node in enumerate(nodes))
    one.add_secret("one-before")
    two.add_secret("two-before")
    relay.refuse()
    for node in nodes:
        node.wait_for_state("degraded")
    two.start()
    one.add_secret("one-during")
    two.add_secret("two-during")
    assert one.secrets() == two.secrets() == contents("one-before", "two-before", "one-during", "two-during")
    assert one.ready() and two.ready()
    assert [node.json("status")["state"] for node in nodes] == ["degraded"] * 2


@pytest.mark.slow
def test_the_recovery_key_brings_back_a_cluster_and_its_backup_after_vault_is_destroyed(
    new_plugin, own_vault, etcd, new_etcd, new_apiserver, folder
):
    node, key_file, wrong_file = new_plugin(), folder / "recovery.pem", folder / "wrong.pem"
    public = cli("recovery-key", key_file).stdout.strip()
    cli("recovery-key", wrong_file)
    node.configure(TransitKey(own_vault).backend()).start()
    api = new_apiserver(config_for(node))
    api.add_secret("older")
    assert "not sealed to a recovery key" in cli("verify", *etcd.flags, "--recovery-key", key_file, code=1).stdout

    node.reload(recovery_public_key=public)
    assert node.json("verify", *etcd.flags, code=1)["resources"][0]["recoverable"] == 0
    assert node.json("reencrypt", *api.kubeconfig(), *etcd.flags)["verification"]["resources"][0]["recoverable"] == 1
    api.add_secret("newer")
    etcd.ctl("snapshot", "save", folder / "snapshot.db")

    for process in (own_vault.process, node, api):
        process.kill()
    assert (
        "decrypts every stored DEK (1 DEK, for 2 objects)"
        in cli("verify", *etcd.flags, "--recovery-key", key_file).stdout
    )
    assert "wrong recovery private key" in cli("verify", *etcd.flags, "--recovery-key", wrong_file, code=1).stdout

    for store in (etcd, new_etcd(folder / "snapshot.db")):
        node = new_plugin().configure(recovery_public_key=public)
        node.run("key", "init")
        node.configure(node.local, {"type": "recovery", "key_file": key_file}).start()
        api = new_apiserver(config_for(node), etcd=store)
        assert node.json("reencrypt", *api.kubeconfig(), *store.flags)["resources"][0]["rewritten"] == 2
        api.kill()
        node.configure(node.local).restart()
        assert api.start().secrets() == contents("older", "newer")
        api.kill()
