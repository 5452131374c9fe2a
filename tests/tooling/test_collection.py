"""Parallel workers must collect the same tests, so no id may depend on the time or on Python's hashing."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def test_a_later_process_collects_the_same_ids(request):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider"]
    listed = subprocess.check_output(command, cwd=ROOT, env=environment | {"PYTHONHASHSEED": "1"}, text=True)
    ours = [item.nodeid for item in request.session.items]
    wanted = set(ours)
    assert sorted(line for line in listed.split("\n") if line in wanted) == sorted(ours)
