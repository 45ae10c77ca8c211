"""A healthy client that works on beside one that is in trouble."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .tokens import confirmed
from .window_cases import DATA

BYTES = 100_000
# Behind a silent peer, a request would wait for the NIC's retries, which take 1.9 s.
LATENCY_MAX_SECONDS = 1.5


@contextlib.contextmanager
def healthy_neighbour(service, window, latency_max_seconds=LATENCY_MAX_SECONDS):
    """Downloads again and again while the block runs. Each download must be right, and none may be held up."""
    key = service.stored(DATA[:BYTES])
    is_over = threading.Event()

    def download():
        """Makes one download, checks it, and returns its seconds."""
        window.memory[:BYTES] = bytes(BYTES)
        began = time.monotonic()
        assert confirmed(service("GET", key, window.token())) == (200, BYTES)
        latency = time.monotonic() - began
        assert window.memory[:BYTES] == DATA[:BYTES]
        return latency

    def work():
        latencies = [download()]
        while not is_over.wait(0.02):
            latencies.append(download())
        return latencies

    # The first download makes the connection, and its time does not count.
    download()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            is_over.set()
    latencies = working.result()
    print(f"the neighbour made {len(latencies)} downloads, the slowest in {max(latencies):.2f} s")
    assert max(latencies) < latency_max_seconds


@contextlib.contextmanager
def within(seconds):
    """Fails if the block takes this long."""
    began = time.monotonic()
    yield
    elapsed = time.monotonic() - began
    print(f"it took {elapsed:.1f} s of {seconds}")
    assert elapsed < seconds
