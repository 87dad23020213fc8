"""The pure state step, under random events and times, against the table in docs/daemon.md."""

import random
from collections import Counter

import pytest

from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.core.state import BackendState, Failed, Listed, Reloaded, Sampled, TimePassed, Worked, step
from kmsplugin.daemon.errors import NoWritingKey, Unavailable
from tests.harness.processes import ROOT

KEKS = [Kek(f"v{version}", version) for version in range(1, 200)]


def documented_rows():
    """For each situation: the state, whether healthz is ok, the key id, and the code that Encrypt gets at once."""
    text = (ROOT / "docs/daemon.md").read_text().partition("## What the daemon answers")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]
    refusals = {"`UNAVAILABLE`": Unavailable, "`FAILED_PRECONDITION`": NoWritingKey}
    return {row[0]: (row[1], row[2] == "`ok`", row[3], refusals.get(row[4])) for row in rows[1:]}


def listing(first, last, may_lag=0):
    keys = tuple(KEKS[first : last + 1])
    return Listing(keys, keys[-1] if keys else NoWritingKey("no such key"), may_lag=may_lag)


class World:
    """A backend that fails and returns, told to the step as a monitor would tell it. It keeps its own plain account."""

    def __init__(self, seed):
        self.dice, self.now, self.grace = random.Random(seed), 0.0, 60
        self.state = BackendState(writes=True, grace=self.grace)
        self.first = self.last = 0
        self.reached, self.keyless, self.swapped = False, False, False
        self.down_since = self.known = None

    def tell(self, *events):
        for event in events:
            self.state = step(self.state, event, self.now)

    def answer(self):
        if self.swapped:
            return self.find_swapped()
        self.tell(Listed(listing(self.first, self.last)), Sampled(KEKS[self.last].id, True), Worked(KEKS[self.last]))
        self.reached, self.keyless, self.down_since, self.known = True, False, None, KEKS[self.last]
        return None

    def rotate(self):
        self.last, self.swapped = self.last + 1, False
        self.answer()

    def retire(self):
        self.first = min(self.first + 1, self.last)
        self.answer()

    def fail(self):
        self.tell(Failed("down"))
        self.down_since = self.now if self.down_since is None else self.down_since

    def lose_key(self):
        self.tell(Listed(listing(0, -1)), Worked(None))
        self.reached, self.keyless, self.down_since, self.known = True, True, None, None

    def swap(self):
        if self.known == KEKS[self.last]:
            self.swapped = True
            self.find_swapped()

    def find_swapped(self):
        if self.known is not None:
            self.tell(Listed(listing(self.first, self.last)), Sampled(KEKS[self.last].id, False))
            self.fail()

    def restore(self):
        self.swapped = False
        self.answer()

    def wait(self):
        self.now += self.dice.choice([0.001, 1, 30, 59.999, 60, 4000])
        self.tell(TimePassed())

    def reload(self):
        self.grace = self.dice.choice([0, 60, 3600])
        self.tell(Reloaded(writes=True, grace=self.grace, writes_anew=False))

    def situation(self):
        if not self.reached:
            return "Not reached since the start"
        if self.down_since is None:
            return "It has no key to write with" if self.keyless else "The backend answers"
        if self.known is None:
            return None  # It had no key, and then went silent: two rows at once.
        if self.now >= self.down_since + self.grace:
            return "Past the grace"
        return "Its key's material was replaced" if self.swapped else "It fails, hangs or denies us, inside the grace"


def test_any_sequence_of_events_leads_to_the_documented_answers():
    rows, met = documented_rows(), Counter()
    moves = ["answer"] * 2 + ["fail", "wait"] * 4 + ["rotate", "retire", "lose_key", "swap", "restore", "reload"]
    for seed in range(300):
        world = World(seed)
        for move in world.dice.choices(moves, k=60):
            getattr(world, move)()
            state, situation = world.state, world.situation()
            met[situation] += 1
            if situation is None:
                assert state.health == "failed" and state.write_refusal is Unavailable
                continue
            health, healthy, key_id, refusal = rows[situation]
            assert (state.health, state.health != "failed", state.write_refusal) == (health, healthy, refusal), seed
            assert state.active == (None if key_id == "empty" else world.known), seed
            assert bool(state.cause) == (health != "ok")
            inside = situation.startswith(("The backend", "It fails", "Its key's"))
            assert (world.known is not None and world.known.id in state.served) == inside, seed
    elsewhere = {"A backend that only reads fails", "Its keyring is gone or unreadable"}
    assert met.keys() >= rows.keys() - elsewhere and min(met.values()) > 100


def test_a_keyring_that_is_gone_has_no_grace_to_run_out():
    state = BackendState(writes=True, grace=60, revocable=False)
    for event in (Listed(listing(0, 0)), Worked(KEKS[0]), Failed("no such file")):
        state = step(state, event, 0)
    state = step(state, TimePassed(), 10**9)
    documented = documented_rows()["Its keyring is gone or unreadable"]
    assert (state.health, state.serves, "last known", state.write_refusal) == documented
    assert state.served == {KEKS[0].id}


def working(last, **options):
    state = step(BackendState(**{"writes": True, "grace": 60} | options), Listed(listing(0, last, 10)), 0)
    return step(state, Worked(KEKS[last]), 0)


def test_a_backend_that_only_reads_serves_for_the_grace_too():
    state = step(working(0, writes=False), Failed("denied"), 5)
    assert (state.health, state.served) == ("degraded", {"v1"})
    assert (step(state, TimePassed(), 65).health, step(state, TimePassed(), 65).served) == ("failed", set())


@pytest.mark.parametrize("seed", range(20))
def test_stale_listings_never_take_away_a_key_that_is_seen_at_work(seed):
    dice, state, now = random.Random(seed), working(3), 0
    for _ in range(50):
        now += dice.choice([0.5, 9, 100])
        state = step(step(state, Listed(listing(0, dice.randint(0, 3), 10)), now), Worked(KEKS[3]), now)
        assert (state.health, state.active, state.lost, len(state.served)) == ("ok", KEKS[3], set(), 4)


def test_a_restore_is_believed_once_it_has_lasted_and_a_new_key_at_once():
    state = working(1)
    for now, keys in ((1, 2), (10.9, 2), (11, 1)):
        state = step(step(state, Listed(listing(0, 0, 10)), now), Failed("too new"), now)
        assert len(state.served) == keys
    assert state.lost == {"v2"} and state.candidate == KEKS[0]
    another = Kek("another v1", 1)
    assert step(working(1), Listed(Listing((another,), another, may_lag=10)), 1).lost == {"v1", "v2"}
