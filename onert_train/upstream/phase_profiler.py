"""Measurement of time and peak memory in each phase of a run, for upstream's closing summary.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..machine import read_peak_memory

_POLL_SECONDS = 0.1


def _sample_memory_kb() -> dict[str, int]:
    """Return the resident set size, its high-water mark and the proportional set size, in KB."""
    import psutil  # Only here, since it adds over a megabyte to a run's memory.

    process = psutil.Process()
    usage = process.memory_full_info() if psutil.LINUX else process.memory_info()
    pss = getattr(usage, "pss", 0)  # Only Linux has it.
    return {"RSS": usage.rss // 1024, "HWM": read_peak_memory() // 1024, "PSS": pss // 1024}


class PhaseProfiler:
    """Times consecutive phases of a run. With `polls_memory`, a thread also samples memory use."""

    def __init__(self, polls_memory: bool) -> None:
        self.polls_memory = polls_memory
        self.duration_ms: dict[str, float] = {}  # By phase.
        # By phase and then by measure: the peak, less the value when this object was created.
        self.peak_kb: dict[str, dict[str, int]] = {}
        self._baseline_kb = _sample_memory_kb() if polls_memory else {}
        self._current_phase = ExitStack()

    def begin(self, name: str) -> None:
        """End the current phase, if there is one, and begin the next."""
        self.end()
        self._current_phase.enter_context(self._measure(name))

    def end(self) -> None:
        """End the current phase and record its results."""
        self._current_phase.close()

    @contextmanager
    def _measure(self, name: str) -> Iterator[None]:
        finished = threading.Event()
        samples = []

        def poll() -> None:
            while not finished.wait(_POLL_SECONDS):
                samples.append(_sample_memory_kb())

        if self.polls_memory:
            threading.Thread(target=poll, daemon=True).start()
        start = time.perf_counter()
        try:
            yield
        finally:
            finished.set()
        self.duration_ms[name] = 1000 * (time.perf_counter() - start)
        if self.polls_memory:
            samples.append(_sample_memory_kb())
            self.peak_kb[name] = {
                measure: max(0, max(sample[measure] for sample in samples) - baseline)
                for measure, baseline in self._baseline_kb.items()
            }
