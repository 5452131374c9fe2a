"""Keeps the answer quick, however large a library or slow a disk."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
SECONDS = 0.8  # for each of the few scans whose length has no bound


class OutOfTime(Exception):
    pass


def in_time(items: Iterable[T]) -> Iterator[T]:
    """Raises OutOfTime if items remain when the time is up."""
    deadline = time.monotonic() + SECONDS
    late = False
    for item in items:
        if late:
            raise OutOfTime(f"stopped reading after {SECONDS} s")
        yield item
        late = time.monotonic() > deadline
