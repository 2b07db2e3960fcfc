"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop, which training obeys between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def _list_stop_signals() -> list[int]:
    """Return the signals to catch on this system and in this thread."""
    if threading.current_thread() is not threading.main_thread():
        return []  # Only the main thread may set signal handlers.
    signals: list[int] = [signal.SIGINT, signal.SIGTERM]
    # On Windows, one process can stop another gently only by Ctrl-Break.
    if ctrl_break := getattr(signal, "SIGBREAK", None):
        signals.append(ctrl_break)
    # nohup ignores SIGHUP, because the run is meant to outlive its terminal.
    hang_up = getattr(signal, "SIGHUP", None)
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:
        signals.append(hang_up)
    return signals


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that is set when a stop signal arrives. A second Ctrl-C interrupts at once."""
    stop_requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop_requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()

    previous_handlers = {number: signal.signal(number, handle) for number in _list_stop_signals()}
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
