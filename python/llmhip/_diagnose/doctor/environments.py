"""The Python environments in which PyTorch, or ROCm's wheels, may be."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from llmhip._diagnose.doctor.sysroot import Sysroot, search_path

IMAGE_PREFIXES = ("/opt/venv", "/opt/conda")


def own_sites() -> list[str]:
    return [str(Path(folder).absolute()) for folder in sys.path[1:]]  # the first is only where we started


def environments(root: Sysroot) -> Iterator[tuple[str, list[str]]]:
    """Each Python with its package folders. Ours is first, but llmhip may be installed apart."""
    yield sys.executable, own_sites()
    active = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    on_path = (str(PurePosixPath(folder).parent) for folder in search_path())
    users = f"{os.environ.get('HOME', '')}/.local"
    for prefix in dict.fromkeys([*active, *on_path, *IMAGE_PREFIXES, users]):
        python = f"{prefix.rstrip('/')}/bin/python3"
        for site in reversed(root.glob(prefix, "lib*/python3*/*-packages")):
            yield python if root.exists(python) else "python3", [site]
