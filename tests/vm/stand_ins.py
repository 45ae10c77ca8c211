"""The stand-ins themselves. What passes on them shows little unless they refuse what real ones would."""

import os
import signal
import subprocess

import pytest
from harness.stand_ins import BUILT, GPU

ORDER = "the states come in their order"
TOO_LITTLE = "the mask has all that the step requires"
TOO_MUCH = "the mask has nothing else"
SILENCE = "transport retry counter exceeded"


def probe(mistake, **variables):
    environment = os.environ | GPU | variables
    return subprocess.run([BUILT / "probe", mistake], env=environment, capture_output=True, text=True, timeout=120)


def test_bytes_move_where_no_mistake_is_made():
    assert probe("none").stdout == "moved\n"


@pytest.mark.parametrize(
    ("mistake", "step", "rule"),
    [
        ("target-without-srq", "target's creation", "a target has a shared receive queue"),
        ("target-without-access-flags", "target to INIT", TOO_LITTLE),
        ("target-with-relaxed-ordering", "target to INIT", "relaxed ordering is for regions"),
        ("target-without-global-route", "target to RTR", "an address vector on RoCE is global"),
        ("target-to-rts", "target to RTS", ORDER),
        ("initiator-with-receive-queue", "initiator's creation", "an initiator receives nothing"),
        ("initiator-with-access-flags", "initiator to INIT", TOO_MUCH),
        ("initiator-with-destination", "initiator to RTR", TOO_MUCH),
        ("initiator-skips-rtr", "initiator to RTS", ORDER),
        ("initiator-without-psn", "initiator to RTS", TOO_LITTLE),
        ("post-before-rts", "post", "requests are posted in the state RTS"),
        ("address-before-operation", "post", "one operation come before the setters"),
        ("post-without-address", "post", "a request has memory and a DC address"),
        ("dma-buf-at-other-offset", "registration", "lie alike in their pages"),
    ],
)
def test_a_wrong_mask_or_order_is_refused_by_its_rule(mistake, step, rule):
    done = probe(mistake)
    assert done.stdout == f"failed: {step}\n"
    assert rule in done.stderr


@pytest.mark.parametrize(
    ("mistake", "step"),
    [
        ("other-key", SILENCE),
        ("other-mtu", SILENCE),
        ("no-cuda-context", "allocation"),
        ("export-part-of-a-page", "export"),
        ("copy-past-the-end", "copy"),
    ],
)
def test_other_mistakes_fail_where_they_would_on_hardware(mistake, step):
    assert probe(mistake).stdout == f"failed: {step}\n"


def test_the_processor_cannot_touch_gpu_memory():
    assert probe("touch-gpu-memory").returncode == -signal.SIGSEGV


def test_a_lost_write_is_confirmed_and_does_not_arrive():
    assert probe("none", DC_STAND_IN_LOSES_EVERY="1").stdout == "failed: comparison\n"


def test_nothing_leaks():
    # Without glibc's caches and further arenas, the count of the heap's bytes is exact.
    exact = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"
    assert probe("leaks", GLIBC_TUNABLES=exact).stdout == "files 0, mappings 0, heap bytes 0\n"
