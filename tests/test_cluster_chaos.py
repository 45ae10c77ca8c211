"""Clients' histories stay linearizable while targets are killed, paused and cut off, and etcd loses its quorum.

CHAOS_SECONDS and CHAOS_SEED change the length and the seed.
"""

import contextlib
import os
import random
import time

import pytest
from harness import RpcError, needs, wait_until
from harness.cluster import keys_on, shards_of, url_of
from harness.history import BUCKET, History, violations
from harness.site import S3_PORT, Site

SECONDS = float(os.environ.get("CHAOS_SECONDS", "60"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
LAYOUT = {"a": ["Shelfn1"], "b": ["Shelfn2"], "c": ["Shelfn3"]}
# After a failover, the fault lasts this much longer, so that the new owner's writes overtake the old one's.
OVERLAP_SECONDS = 0.7
# One in this many faults of a long run ends at a random time, perhaps in the middle of the failover.
BRIEF_FAULT_ODDS = 3


class Nemesis:
    """Each fault is a context, in which the victim's shards must go to other targets."""

    def __init__(self, site, history, seed):
        self.site = site
        self.history = history
        self.unused_keys = {name: keys_on(name, BUCKET, LAYOUT) for name in LAYOUT}
        self.random = random.Random(seed)

    @contextlib.contextmanager
    def kill(self, victim):
        victim.kill()
        yield
        victim.start()

    def pause(self, victim):
        return victim.frozen()

    def cut_off_from_all_but_clients(self, victim):
        return self.site.machine_of(victim).cut_off(*self.site.etcd.ports, self.site.shelf.port, S3_PORT)

    def cut_off_from_etcd(self, victim):
        return self.site.machine_of(victim).cut_off(*self.site.etcd.ports)

    def cut_off_from_shelf(self, victim):
        return self.site.machine_of(victim).cut_off(self.site.shelf.port)

    def fail_over(self, fault, is_brief):
        name = self.random.choice(list(LAYOUT))
        victim = self.site.owner_of(name)
        address, url = victim.address, url_of(victim)
        observer = next(target for target in self.site.targets if target is not victim)

        def has_failed_over():
            return all(each["state"] == "serving" and each["owner"] != url for each in shards_of(observer).values())

        with fault(victim):
            if is_brief:
                time.sleep(self.random.uniform(0.5, 7))
            else:
                wait_until(has_failed_over, f"a failover from {address}", 120)
                # The other clients spend most of a fault in time-outs, and seldom do this.
                self.history.ask_former_owner(next(self.unused_keys[name]), address, observer.address)
                time.sleep(OVERLAP_SECONDS)

    def lose_quorum(self):
        with self.site.etcd.frozen(*self.random.sample(range(3), 2)):
            time.sleep(3)

    def hand_over(self):
        name = self.random.choice(list(LAYOUT))
        # The last fault may not be quite over.
        with contextlib.suppress(RpcError):
            self.site.owner_of(name).rpc("s3_hand_over_shard", name=name)

    def run(self, seconds):
        """Goes through every kind of fault, in a random order, and again until the time is up. Returns their count."""
        cuts = [self.cut_off_from_all_but_clients, self.cut_off_from_etcd, self.cut_off_from_shelf]
        faults = [self.kill, self.pause, *cuts, self.lose_quorum, self.hand_over]
        began = time.monotonic()
        count = 0
        while True:
            for fault in self.random.sample(faults, len(faults)):
                is_first_round = count < len(faults)
                if not is_first_round and time.monotonic() > began + seconds:
                    return count
                print(f"{time.monotonic() - began:.1f} s: {fault.__name__}", flush=True)
                if fault in (self.lose_quorum, self.hand_over):
                    fault()
                else:
                    self.fail_over(fault, is_brief=not is_first_round and not self.random.randrange(BRIEF_FAULT_ODDS))
                self.site.wait_until_whole()
                count += 1


@needs.root
@pytest.mark.timeout(SECONDS * 1.5 + 400)
def test_every_key_is_linearizable_and_nothing_acknowledged_is_lost(folder, closing):
    print(f"the seed is {SEED}")
    site = closing(Site(folder, LAYOUT, [True] * 3, mib=2048))
    site.targets[0].s3().create_bucket(Bucket=BUCKET)
    history = closing(History([target.address for target in site.targets], SEED))
    faults = Nemesis(site, history, SEED).run(SECONDS)
    history.close()

    # The last reads are of what the disks hold, which a former owner's late writes would have spoilt.
    for name in LAYOUT:
        site.owner_of(name).rpc("s3_hand_over_shard", name=name)
    history.read_every_key()
    print(f"{faults} faults, and these requests: {dict(history.counts)}")
    assert history.faults + violations(history.lines) == []
    assert min(history.counts[kind] for kind in ("read", "done", "condition_failed", "turned away")) > 20


def write(began, ended, value, outcome="done", allowed=()):
    fields = {"kind": "write", "value": value, "allowed": list(allowed), "outcome": outcome}
    return {"key": "key", "began": began, "ended": ended} | fields


def read(began, ended, value):
    return {"key": "key", "began": began, "ended": ended, "kind": "read", "value": value}


@pytest.mark.parametrize(
    ("lines", "is_legal"),
    [
        pytest.param([write(1, 2, 1), write(3, 6, 2), read(4, 5, 1)], True, id="a read beside a write"),
        pytest.param([write(1, None, 1, "unknown"), read(3, 4, None), read(5, 6, 1)], True, id="a late write"),
        pytest.param([write(1, 2, 1), write(3, 4, 2), read(5, 6, 1)], False, id="a stale read"),
        pytest.param([write(1, 2, 1), read(3, 4, None)], False, id="a lost object"),
        pytest.param([write(1, 4, 1, allowed=[None]), write(2, 3, 2, allowed=[None])], False, id="two winners"),
        pytest.param([write(1, 2, 1), write(3, 4, 2, "condition_failed", [1])], False, id="a wrong refusal"),
    ],
)
def test_the_checker_tells_a_legal_history_from_an_illegal_one(lines, is_legal):
    assert violations(lines) == ([] if is_legal else ["key is not linearizable"])
