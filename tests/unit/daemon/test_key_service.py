"""The key service and its cache, on a backend that can be made to fail and a clock that can be moved."""

import asyncio
import secrets
from collections import Counter
from dataclasses import replace

import pytest

from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.policy import Hooks, Policy
from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.errors import BadCiphertext, NoWritingKey, Unavailable, UnknownKey
from kmsplugin.daemon.formats import aead
from kmsplugin.daemon.formats.recovery import PrivateKey

DEK = bytes(range(32))
POLICY = Policy(refresh_interval=3600, outage_grace=60, hierarchy=False, recovery=None, cache_size=10, cache_ttl=None)


class Device:
    """A backend that counts its calls, and raises `fault` from each while that is set."""

    name, timeout, max_calls, shared, revocable, foreign_reader = "local", 5, 8, False, True, None

    def __init__(self):
        self.keys, self.calls, self.fault = {}, Counter(), None
        self.rotate()

    def rotate(self):
        version = max((kek.version for kek in self.keys), default=0) + 1
        self.keys[Kek(f"local:v{version}:{secrets.token_hex(8)}", version)] = secrets.token_bytes(32)

    def list_keys(self):
        self._count("list")
        return Listing(tuple(self.keys), list(self.keys)[-1] if self.keys else NoWritingKey("no such key"))

    def wrap(self, kek, plaintext, aad):
        self._count("wrap")
        return aead.seal(self.keys[kek], plaintext, aad)

    def unwrap(self, kek, wrapped, aad):
        self._count("unwrap")
        return aead.unseal(self.keys[kek], wrapped, aad)

    def derive(self, kek):
        self._count("derive")
        return aead.expand(self.keys[kek], "derive")

    def _count(self, operation):
        self.calls[operation] += 1
        if self.fault:
            raise self.fault


class Service:
    """The key service, called as the gRPC adapter calls it."""

    def __init__(self, runner, device, **settings):
        self.run, self.device, self.now = runner.run, device, 0.0
        self.active = ActiveBackends([device], replace(POLICY, **settings), Hooks(clock=lambda: self.now))
        self.keys = KeyService(self.active)
        self.run(self.active.start())

    def refresh(self):
        self.run(self.active.serving.refresh())
        return self.keys.report()

    def encrypt(self):
        return self.run(self.keys.encrypt(DEK, Deadline.after(5)))

    def decrypt(self, wrapped):
        cached = self.keys.cached(wrapped.key_id, wrapped.ciphertext, wrapped.annotations)
        return cached or self.run(self.keys.decrypt(wrapped, Deadline.after(5)))


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("kmsplugin.daemon.core.monitor._REFRESH_GAP", 0)
    device = Device()
    with asyncio.Runner() as runner:
        yield lambda **settings: Service(runner, device, **settings)


@pytest.mark.parametrize("hierarchy", [False, True])
@pytest.mark.parametrize("recovery", [None, PrivateKey(DEK).public], ids=["no recovery key", "recovery key"])
def test_another_node_decrypts_under_the_id_that_status_gives(start, hierarchy, recovery):
    one, two = start(hierarchy=hierarchy, recovery=recovery), start()
    wrapped = one.encrypt()
    assert one.keys.status() == ("ok", wrapped.key_id) and two.decrypt(wrapped) == DEK
    assert not recovery or PrivateKey(DEK).open(wrapped) == DEK
    with pytest.raises(BadCiphertext):
        two.decrypt(replace(wrapped, ciphertext=wrapped.ciphertext[:-1]))


def test_callers_of_one_ciphertext_share_one_unwrap_and_later_ones_need_none(start):
    wrapped, service = start().encrypt(), start()
    before = service.device.calls["unwrap"]

    async def together():
        return await asyncio.gather(*(service.keys.decrypt(wrapped, Deadline.after(5)) for _ in range(20)))

    assert set(service.run(together())) == {service.decrypt(wrapped)} == {DEK}
    assert service.device.calls["unwrap"] == before + 1


def test_the_cache_serves_through_an_outage_until_the_grace_ends(start):
    service = start()
    cold, warm = start().encrypt(), service.encrypt()
    service.device.fault = Unavailable("it is down")
    assert service.refresh().state == "degraded" and service.keys.status().healthz == "ok"
    assert service.decrypt(warm) == DEK
    for call in (
        service.encrypt,
        lambda: service.decrypt(cold),
        lambda: service.run(service.keys.prove(warm, Deadline.after(5))),
    ):
        with pytest.raises(Unavailable, match="it is down"):
            call()
    service.now += 60
    assert (service.refresh().state, service.keys.report().cache.entries) == ("failed", 0)
    service.device.fault = None
    assert service.refresh().state == "ok" and service.decrypt(warm) == DEK


def test_with_the_hierarchy_an_outage_costs_no_call(start):
    one, two = start(hierarchy=True), start(hierarchy=True)
    one.device.fault = Unavailable("it is down")
    assert one.refresh().state == two.refresh().state == "degraded" and two.decrypt(one.encrypt()) == DEK


def test_a_key_from_a_rotation_elsewhere_is_found_without_waiting_for_a_refresh(start):
    behind = start()
    behind.device.rotate()
    assert behind.decrypt(start().encrypt()) == DEK


def test_a_rewrite_is_advised_only_while_a_key_is_left_to_write_with(start):
    service = start()
    service.device.rotate()
    service.refresh()
    for command in ("reencrypt", "migrate"):
        service.device.keys.popitem()
        assert f"`kmsplugin {command}`" in service.refresh().warnings[0]


def test_a_key_that_is_lost_leaves_the_cache_and_is_reported_until_it_is_back(start):
    service = start()
    service.device.rotate()
    service.refresh()
    wrapped, (kek, material) = service.encrypt(), service.device.keys.popitem()
    assert service.refresh().lost_key_ids == (kek.id,)
    with pytest.raises(UnknownKey):
        service.decrypt(wrapped)
    assert service.keys.report().missing_key_ids == (kek.id,)
    service.device.keys[kek] = material
    assert not service.refresh().warnings and service.decrypt(wrapped) == DEK
