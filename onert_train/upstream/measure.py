"""Time and memory per phase of a run, for upstream's closing summary."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from ..machine import peak_memory

_POLL_SECONDS = 0.1


def _kilobytes() -> dict[str, int]:
    """Only Linux has a PSS."""
    process = psutil.Process()
    used = process.memory_full_info() if psutil.LINUX else process.memory_info()
    sizes = {"RSS": used.rss, "HWM": peak_memory(), "PSS": getattr(used, "pss", 0)}
    return {title: size // 1024 for title, size in sizes.items()}


class Phases:
    def __init__(self, polls_memory: bool) -> None:
        self.polls_memory = polls_memory
        self.milliseconds: dict[str, float] = {}
        self.kilobytes: dict[str, dict[str, int]] = {}  # Each phase's peaks above the start.
        self._baseline = _kilobytes() if polls_memory else {}
        self._current = ExitStack()

    def begin(self, name: str) -> None:
        self.end()
        self._current.enter_context(self._phase(name))

    def end(self) -> None:
        self._current.close()

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        finished, samples = threading.Event(), []

        def poll() -> None:
            while not finished.wait(_POLL_SECONDS):
                samples.append(_kilobytes())

        if self.polls_memory:
            threading.Thread(target=poll, daemon=True).start()
        started = time.perf_counter()
        try:
            yield
        finally:
            finished.set()
        self.milliseconds[name] = 1000 * (time.perf_counter() - started)
        if self.polls_memory:
            samples.append(_kilobytes())
            self.kilobytes[name] = {
                title: max(0, max(sample[title] for sample in samples) - base)
                for title, base in self._baseline.items()
            }
