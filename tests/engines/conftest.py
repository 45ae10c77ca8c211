import pytest
from harness import aio
from harness.python import service


@pytest.fixture
def target(launch, folder, monkeypatch):
    """A target that the AWS_* variables name, and that keeps its objects and its port over a restart."""
    target = launch(aio(folder, "Disk", 1024), *service("Disk"))
    for name, value in target.environment().items():
        monkeypatch.setenv(name, value)
    return target
