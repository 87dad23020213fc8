import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import cluster, hsm, kube
from tests.harness.plugin import Plugin
from tests.harness.relay import Relay
from tests.harness.swtpm import Swtpm
from tests.harness.vault import TransitKey, Vault

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may reach the servers or the config of whoever runs it.
for name in list(os.environ):
    if name.startswith(("VAULT_", "ETCD", "KUBE")) or name in ("KMSPLUGIN_CONFIG", "NOTIFY_SOCKET"):
        del os.environ[name]
os.environ["KUBECONFIG"] = os.devnull + "/none"
os.environ["TPM2TOOLS_TCTI"] = f"device:{os.devnull}/none"
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# A shell starts a background job with SIGINT ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# nohup does the same with SIGHUP.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    """The paths that can lose data come first. The longest of them lead, so that their waiting overlaps the rest."""
    items.sort(key=lambda item: (not item.get_closest_marker("first"), "rollout" not in item.path.parts))


def _short_folder():
    """pytest's own folders can be too long for a socket's name."""
    folder = Path(tempfile.mkdtemp(prefix="kms"))
    yield folder
    shutil.rmtree(folder)


folder = pytest.fixture(_short_folder, name="folder")
shared_folder = pytest.fixture(_short_folder, name="shared_folder", scope="session")


@pytest.fixture
def new_folder(folder):
    numbers = itertools.count()
    return lambda name: folder / f"{name}{next(numbers)}"


@pytest.fixture
def new_plugin(new_folder):
    plugins = []
    yield lambda: plugins.append(Plugin(new_folder("node"))) or plugins[-1]
    for plugin in plugins:
        plugin.kill()
    for plugin in plugins:
        if plugin.process:
            assert not [line for line in plugin.logs() if "unexpected " in line["message"]]


@pytest.fixture
def plugin(new_plugin):
    return new_plugin()


@pytest.fixture
def daemon(plugin):
    """A running daemon with a new local keyring."""
    return plugin.start("--init")


@pytest.fixture(scope="session")
def vault(shared_folder):
    server = Vault(shared_folder / "vault")
    yield server
    server.process.kill()


@pytest.fixture
def own_vault(new_folder):
    """A Vault that the test may seal or destroy."""
    server = Vault(new_folder("vault"))
    yield server
    server.process.kill()


@pytest.fixture
def transit(vault):
    return TransitKey(vault)


@pytest.fixture
def relay(vault):
    relay = Relay(vault.port)
    yield relay
    relay.refuse()


@pytest.fixture
def softhsm(new_folder):
    return hsm.SoftHsm(new_folder("hsm"))


@pytest.fixture(scope="session")
def shim_module(shared_folder):
    return hsm.Shim.build(shared_folder)


@pytest.fixture
def shim(softhsm, shim_module):
    return hsm.Shim(softhsm, shim_module)


@pytest.fixture
def nss(new_folder):
    return hsm.Nss(new_folder("nss"))


@pytest.fixture
def tpm(new_folder):
    token = hsm.Tpm(new_folder("tpm"))
    yield token
    token.process.kill()


@pytest.fixture
def new_swtpm(new_folder):
    chips = []
    yield lambda: chips.append(Swtpm(new_folder("tpm"))) or chips[-1]
    for chip in chips:
        chip.process.kill()


@pytest.fixture
def new_etcd(new_folder):
    servers = []
    yield (
        lambda snapshot=None, **options: (
            servers.append(kube.Etcd(new_folder("etcd"), snapshot, **options)) or servers[-1]
        )
    )
    for server in servers:
        server.process.kill()


@pytest.fixture
def etcd(new_etcd):
    return new_etcd()


@pytest.fixture
def new_apiserver(new_folder, etcd):
    servers = []

    def start(encryption_config, *flags, etcd=etcd, ready=True, **options):
        servers.append(kube.ApiServer(new_folder("api"), etcd, encryption_config, *flags, **options))
        return servers[-1].start(ready=ready)

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def new_cluster(new_plugin, new_apiserver):
    return lambda count, *more, **options: cluster.build(count, new_plugin, new_apiserver, *more, **options)
