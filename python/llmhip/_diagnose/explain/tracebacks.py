"""Finds in a Python traceback the package that failed."""

import re

_INSTALLED = re.compile(rb"(?:site|dist)-packages[/\\](\w{1,40})")
_KERNELS_IN_SOURCE = re.compile(rb"/(\w{1,40})/ops/")
_LOADERS = (b"torch", b"pip", b"cffi")  # which fail on another package's behalf


def innermost_package(before_error: bytes) -> str:
    """Of the error's own traceback. Those that are chained after it only passed the error on."""
    frames = before_error.rpartition(b"most recent call last")[2]
    is_quoted = b"look up to see its traceback" in frames  # by Transformers, so these are not its frames
    if is_quoted or not (b"-packages" in frames or b"/ops/" in frames):
        return ""
    for line in reversed(frames.splitlines()):
        match = _INSTALLED.search(line) or _KERNELS_IN_SOURCE.search(line)
        if match and match[1] not in _LOADERS:
            return match[1].decode()
    return ""
