"""The signals that ask a command to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)  # on which the trainer saves


@contextmanager
def handling(numbers: Iterable[int], stop: Callable[[int], None]) -> Iterator[None]:
    """Does nothing outside the main thread, and leaves SIGHUP ignored under nohup."""
    wanted = set(numbers) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        wanted.discard(signal.SIGHUP)
    earlier = {number: signal.signal(number, lambda number, _: stop(number)) for number in wanted}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
