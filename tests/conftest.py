"""Fixtures shared by every test: builds, tools and reference data."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def unavailable(reason):
    """Skip the test, except in CI, which must install everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def require_tool():
    def require(name):
        return shutil.which(name) or unavailable(f"{name} is not installed")

    return require


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("LLMHIP_TEST_DATA")
    if not folder:
        unavailable("LLMHIP_TEST_DATA does not name the folder of reference data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def make():
    """Build a target of the Makefile and return its path."""
    built = set()

    def build(target, **variables):
        command = ("make", target, *(f"{name}={value}" for name, value in variables.items()))
        if command not in built:
            folder = ROOT / variables.get("BUILD", "build")
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the folder
                result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
            assert result.returncode == 0, result.stdout + result.stderr
            built.add(command)
        return ROOT / target

    return build
