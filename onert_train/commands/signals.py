"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, answered between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# On Windows, one process can stop another gently only by Ctrl-Break.
_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGINT)}
_HANG_UP = getattr(signal, "SIGHUP", None)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    is_main = threading.current_thread() is threading.main_thread()
    # Under nohup, a run is meant to outlive its terminal.
    hang_up = [_HANG_UP] if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN else []
    previous = {
        number: signal.signal(number, handle) for number in (*_SIGNALS, *hang_up) if is_main
    }
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
