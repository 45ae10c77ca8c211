"""A target's /metrics and /health."""

import http.client

from .target import call, wait_until

METRICS = call("metrics_add_listener", address="127.0.0.1:0")


def fetch(target, path, method="GET"):
    """The status and the text of an answer from the target's first metrics listener."""
    address = target.rpc("metrics_get_listeners")[0]["address"]
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request(method, path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def metric(target, name):
    """The value of the metric kantele_NAME. Its labels, if it has any, are part of the name."""
    _status, text = fetch(target, "/metrics")
    (line,) = (line for line in text.splitlines() if line.startswith(f"kantele_{name} "))
    return float(line.split()[-1])


def wait_for_complaint(target, text):
    """Waits until /health fails, and has the text in its reasons."""

    def complains():
        status, body = fetch(target, "/health")
        return status == 503 and text in body

    wait_until(complains, f"/health to say {text!r}")


def wait_for_health(target):
    wait_until(lambda: fetch(target, "/health") == (200, "ok\n"), "/health to pass")


def requests_of(target, operation):
    return target.rpc("s3_get_stats")["operations"].get(operation, {}).get("requests", 0)
