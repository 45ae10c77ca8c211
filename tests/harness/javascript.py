"""Running the programs of tests/javascript/, whose packages are installed outside the checkout."""

import subprocess

from .target import CACHE, ROOT


def run_javascript(name, target, bucket, endpoint=None):
    environment = target.environment() | {"NODE_PATH": str(CACHE / "javascript/node_modules")}
    if endpoint:
        environment["AWS_ENDPOINT_URL"] = endpoint
    command = ["node", ROOT / f"tests/javascript/{name}.cjs", bucket.name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
