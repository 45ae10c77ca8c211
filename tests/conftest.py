import contextlib
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import Target  # noqa: E402

# No client may look for settings or credentials beyond what a test gives it.
for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)


@pytest.fixture
def folder():
    """Unlike tmp_path, it is short enough for a socket's path in NVIDIA's client."""
    with tempfile.TemporaryDirectory(prefix="kantele-", dir="/var/tmp") as path:
        yield Path(path)


@pytest.fixture
def closing():
    """Returns what it is given, and closes that at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def launch(folder):
    """Starts a target with these config entries. Each one that still runs at the end must stop cleanly."""
    targets = []

    def start(*entries, flags=(), name="target", **popen):
        targets.append(Target(folder, entries, flags, name, **popen))
        return targets[-1].start()

    yield start
    failures = []
    for target in reversed(targets):
        print(target.log[-20_000:])
        try:
            if target.process:
                target.stop()
        except Exception as failure:
            failures.append(failure)
    assert not failures
