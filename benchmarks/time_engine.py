"""Trains one model with one engine, and prints the step time, losses and peak memory as JSON.

`benchmarks.steps` starts this module once for each measurement, with a `Job` as JSON. Engines are
imported only when chosen, so that no other engine counts toward the peak memory.
"""

import contextlib
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BACKENDS = ("native", "numpy")  # The engines that are onert-train.
WARMUP_STEPS = 4  # These steps are not timed, and their losses are reported.


class Job(NamedTuple):
    """What to train, and with which engine."""

    model: str
    inputs: str  # The paths of .npy files. For a detector, both are its folder of images.
    targets: str
    num_classes: int
    task: str | None
    batch_size: int
    optimizer: str
    learning_rate: float
    lora_rank: int | None
    threads: int
    seconds: float  # How long to keep timing steps.
    engine: str = "native"
    memory_budget: int | None = None
    precision: str = "float32"
    uses_avx2: bool = False  # Whether onert-train leaves any wider instructions unused.


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class StepTimer:
    """Records when each step ends, until `seconds` have passed after the warm-up."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.step_ends: list[float] = []

    def record_step(self) -> None:
        self.step_ends.append(time.perf_counter())

    def is_done(self) -> bool:
        timed = self.step_ends[WARMUP_STEPS - 1 :]
        return len(timed) > 2 and timed[-1] - timed[0] > self.seconds

    def median_milliseconds(self) -> float:
        return 1000 * float(np.median(np.diff(self.step_ends[WARMUP_STEPS - 1 :])))


def cycle_batches(job: Job) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    x = np.load(job.inputs, mmap_mode="r")
    y = np.load(job.targets)
    for start in itertools.cycle(range(0, len(y), job.batch_size)):
        rows = slice(start, start + job.batch_size)
        yield np.array(x[rows]), y[rows]


def run_onert_train(job: Job, timer: StepTimer) -> dict[str, Any]:
    """Time `fit`, as the command line runs it, so loading batches and the accuracy count too."""
    import onert_train
    import onert_train.commands.train  # So that the peak memory includes the command line.
    from onert_train.kernels.backend import load_backend

    result = {"losses": []}
    if job.uses_avx2:
        extension = load_backend("native").extension
        extension.instruction_sets(extension.instruction_sets().index("AVX2"))

    class TimingObserver(onert_train.Observer):
        def on_start(self, info):
            result["planned_mb"] = info.planned_bytes / 2**20

        def on_step(self, step, loss):
            timer.record_step()
            if step <= WARMUP_STEPS:
                result["losses"].append(loss)

        def should_stop(self):
            return timer.is_done()

    settings = onert_train.Settings(
        epochs=10**6,
        batch_size=job.batch_size,
        shuffle=False,
        optimizer=job.optimizer,
        learning_rate=job.learning_rate,
        threads=job.threads,
        backend=job.engine,
        memory_budget=job.memory_budget,
        lora_rank=job.lora_rank,
        task=job.task,
        precision=job.precision,
        augment=False,
    )
    if job.task == "detect":
        data = onert_train.Data.open(job.inputs)
    else:
        data = onert_train.Data(job.inputs, job.targets)
    with contextlib.suppress(KeyboardInterrupt):
        onert_train.load(job.model).fit(data, settings, TimingObserver())
    result["peak_mb"] = peak_megabytes()
    return result


def make_baseline_step(job: Job) -> Callable[[np.ndarray, np.ndarray], float]:
    """Return a function that trains on one batch in onert, PyTorch or TensorFlow."""
    model_name = Path(job.model).stem
    if job.engine == "onert":
        os.environ["NUM_THREADS"] = str(job.threads)
        from .onert_session import OnertSession

        session = OnertSession(
            job.model,
            batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            optimizer=job.optimizer,
        )
        one_hot = np.eye(job.num_classes, dtype=np.float32)
        return lambda x, labels: session.step(x, one_hot[labels])
    if job.task == "language":
        from .smollm2 import MODEL_ID, PeftBaseline

        model_id = "distilbert/distilgpt2" if model_name == "distilgpt2" else MODEL_ID
        return PeftBaseline(job.learning_rate, job.threads, job.lora_rank, model_id).step
    if model_name == "minilm":
        from .minilm import MiniLmBaseline

        return MiniLmBaseline(job.learning_rate, job.threads, job.lora_rank).step

    from onert_train import load

    from .baselines import TensorFlowBaseline, TorchBaseline

    state = load(job.model)._live.state  # Importing the tests' `state_of` would add to the peak.
    baseline_type = TorchBaseline if job.engine == "pytorch" else TensorFlowBaseline
    baseline = baseline_type(state.graph, job.optimizer, job.learning_rate, job.threads)
    state.release_mapped_pages()  # The baseline has copied the weights.
    return baseline.step


def run_baseline(job: Job, timer: StepTimer) -> dict[str, Any]:
    if job.task == "detect":
        from .yolo import UltralyticsBaseline

        step = UltralyticsBaseline(job.learning_rate, job.threads, job.batch_size).step
        batches = itertools.repeat(())
    else:
        step = make_baseline_step(job)
        batches = cycle_batches(job)
    losses = []
    for batch in batches:
        losses.append(step(*batch))
        timer.record_step()
        if timer.is_done():
            break
    return {"losses": losses[:WARMUP_STEPS], "peak_mb": peak_megabytes()}


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    timer = StepTimer(job.seconds)
    run = run_onert_train if job.engine in BACKENDS else run_baseline
    result = run(job, timer)
    print(json.dumps({**result, "ms": timer.median_milliseconds()}))


if __name__ == "__main__":
    main()
