"""Clients that note what they have asked and been told, for tests/linearizability to check."""

import collections
import hashlib
import http.client
import itertools
import json
import random
import re
import subprocess
import threading
import time

from .raw_s3 import Request
from .target import PROGRAMS, random_bytes

BUCKET = "bucket"
CLIENTS = 6
KEYS_AT_ONCE = 9
# The clients move on to new keys this often, since the search grows steeply with a key's unknown outcomes.
GENERATION_SECONDS = 8
# A client that has given a paused target up is soon back with a newer request, which that target must not answer.
TIMEOUT_SECONDS = 0.7
PAUSE_SECONDS = 0.01
# What a 503 says if it has turned its request away. After any other, a write may still happen.
TURNED_AWAY = re.compile(rb"it has no owner|is opening it|cannot be reached|has no lease|store is not open")


def body_of(value):
    return f"{value} ".encode() + random_bytes([100, 100, 5000, 70_000][value % 4], value)


def etag_of(value):
    return f'"{hashlib.md5(body_of(value)).hexdigest()}"'


def violations(lines):
    """What the checker has to say against a history."""
    text = "".join(json.dumps(line) + "\n" for line in lines)
    return subprocess.check_output([PROGRAMS / "check-history"], input=text, text=True).splitlines()


class Client:
    """Makes one request at a time, each of a target that it picks at random."""

    def __init__(self, history, seed, timeout=TIMEOUT_SECONDS, addresses=None):
        self.history = history
        self.random = random.Random(seed)
        self.connections = [
            http.client.HTTPConnection(each, timeout=timeout) for each in addresses or history.addresses
        ]
        # By key. Conditions name it.
        self.last_seen = {}

    def ask(self, method, key, headers=None, body=b""):
        """Returns the response with its `body`, or "turned away", or "unknown"."""
        connection = self.random.choice(self.connections)
        path = f"/{BUCKET}/{key}"
        try:
            if connection.sock is None:
                connection.connect()
        except OSError:
            return "turned away"
        try:
            connection.request(method, path, body, Request(method, path, headers).headers)
            response = connection.getresponse()
            response.body = response.read()
        except (OSError, http.client.HTTPException):
            connection.close()
            return "unknown"
        if response.status == 500 and b"checksum" in response.body:
            self.history.faults.append(f"{key} is damaged: {response.body}")
        if response.status >= 500:
            return "turned away" if TURNED_AWAY.search(response.body) else "unknown"
        return response

    def read(self, key, method="GET"):
        """Returns whether there was an answer."""
        began = time.monotonic_ns()
        response = self.ask(method, key)
        if isinstance(response, str):
            self.history.counts["turned away"] += 1
            return False
        assert response.status in (200, 404), response.body
        value = int(response.headers["x-amz-meta-value"]) if response.status == 200 else None
        if value is not None and method == "GET" and response.body != body_of(value):
            self.history.faults.append(f"{key} has wrong bytes")
        self.last_seen[key] = value
        self.history.note(key, began, time.monotonic_ns(), kind="read", value=value)
        return True

    def write(self, key, is_delete=False, is_conditional=False):
        value = None if is_delete else next(self.history.values)
        headers = {} if is_delete else {"x-amz-meta-value": str(value)}
        expected = self.last_seen.get(key)
        allowed = []
        if is_conditional and expected is not None:
            headers["if-match"] = etag_of(expected)
            # Deleting what is not there succeeds, whatever the condition.
            allowed = [expected, None] if is_delete else [expected]
        elif is_conditional and not is_delete:
            headers["if-none-match"] = "*"
            allowed = [None]

        began = time.monotonic_ns()
        response = self.ask("DELETE", key, headers) if is_delete else self.ask("PUT", key, headers, body_of(value))
        if response == "turned away":
            self.history.counts["turned away"] += 1
            return
        outcome = "unknown"
        ended = None
        if response != "unknown":
            assert response.status in (200, 204) or (allowed and response.status in (404, 412)), response.body
            outcome = "done" if response.status < 300 else "condition_failed"
            ended = time.monotonic_ns()
        if outcome == "done":
            self.last_seen[key] = value
        self.history.note(key, began, ended, kind="write", value=value, allowed=allowed, outcome=outcome)

    def take_step(self):
        key = f"shared-{int(time.monotonic() / GENERATION_SECONDS)}-{self.random.randrange(KEYS_AT_ONCE)}"
        steps = [
            lambda: self.read(key),
            lambda: self.read(key, "HEAD"),
            lambda: self.write(key),
            lambda: self.write(key, is_conditional=True),
            lambda: self.write(key, is_delete=True, is_conditional=self.random.random() < 0.5),
            # Nothing overwrites this, so its loss cannot go unseen.
            lambda: self.write(f"single-{next(self.history.values)}"),
        ]
        self.random.choices(steps, weights=[5, 5, 3, 4, 2, 1])[0]()


class History:
    """Its clients run until it is closed."""

    def __init__(self, addresses, seed):
        self.addresses = addresses
        self.lines = []
        self.faults = []
        self.counts = collections.Counter()
        self.values = itertools.count(1)
        self.stopping = threading.Event()
        clients = [Client(self, f"{seed}-{number}") for number in range(CLIENTS)]
        self.threads = [threading.Thread(target=self.run, args=[client]) for client in clients]
        for thread in self.threads:
            thread.start()

    def note(self, key, began, ended, **request):
        self.lines.append({"key": key, "began": began, "ended": ended} | request)
        self.counts[request.get("outcome", "read")] += 1

    def run(self, client):
        try:
            while not self.stopping.wait(PAUSE_SECONDS):
                client.take_step()
        except Exception as failure:
            self.faults.append(repr(failure))

    def close(self):
        self.stopping.set()
        for thread in self.threads:
            thread.join()

    def ask_former_owner(self, key, former_owner, other):
        """Writes the key through one address, and then asks the other, whose index would answer from RAM."""
        Client(self, "writer", timeout=10, addresses=[other]).write(key)
        Client(self, "reader", addresses=[former_owner]).read(key, "HEAD")

    def read_every_key(self):
        client = Client(self, "last", timeout=30)
        for key in sorted({line["key"] for line in self.lines}):
            if not any(client.read(key) for _ in range(50)):
                self.faults.append(f"{key} cannot be read")
