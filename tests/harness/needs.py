"""Marks for the tests that not every machine can run."""

import os
import subprocess

import pytest

from .target import PROGRAMS

IS_FALLBACK = "20.07" in subprocess.run([PROGRAMS / "kantele", "--version"], capture_output=True, text=True).stdout

current_spdk = pytest.mark.skipif(IS_FALLBACK, reason="needs SPDK 25.09 or newer")
fallback_spdk = pytest.mark.skipif(not IS_FALLBACK, reason="needs SPDK 20.07")
root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for namespaces and mounts")
plain_build = pytest.mark.skipif(
    "KANTELE_SANITIZED" in os.environ,
    reason="needs a build without AddressSanitizer, which holds freed memory back and clashes with libfaketime",
)
