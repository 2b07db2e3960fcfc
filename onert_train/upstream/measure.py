"""Time and memory per phase of a run, for upstream's closing summary."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_POLL_SECONDS = 0.1
_SOURCES = {"RSS": ("status", "VmRSS"), "HWM": ("status", "VmHWM"), "PSS": ("smaps_rollup", "Pss")}


def _kilobytes() -> dict[str, int]:
    """Linux only; elsewhere the figures are 0."""
    figures = dict.fromkeys(_SOURCES, 0)
    for title, (file, field) in _SOURCES.items():
        path = Path("/proc/self", file)
        if path.exists() and (found := re.search(rf"^{field}:\s*(\d+)", path.read_text(), re.M)):
            figures[title] = int(found[1])
    return figures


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
