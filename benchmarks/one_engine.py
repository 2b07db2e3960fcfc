"""Trains one file with one engine, and prints step times, losses and peak memory as JSON."""

import contextlib
import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np

_FIRST_STEPS = 4


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Clock:
    """The first steps give the losses and warm up; the rest are timed."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.ticks = seconds, []

    def tick(self) -> None:
        self.ticks.append(time.perf_counter())

    def is_done(self) -> bool:
        timed = self.ticks[_FIRST_STEPS - 1 :]
        return len(timed) > 2 and timed[-1] - timed[0] > self.seconds

    def milliseconds(self) -> float:
        return 1000 * float(np.median(np.diff(self.ticks[_FIRST_STEPS - 1 :])))


def run_ours(job: dict, clock: Clock) -> dict:
    """Through `fit`, as the command line trains: reading the batch and the accuracy count too."""
    import onert_train
    import onert_train.commands.train  # So that the peak memory is the command's.

    result = {}

    class Watch(onert_train.Observer):
        def on_start(self, info):
            result["planned_mb"] = info.planned_bytes / 2**20

        def on_step(self, step, loss):
            clock.tick()

        def should_stop(self):
            return clock.is_done()

    settings = onert_train.Settings(
        epochs=10**6,
        batch_size=job["batch"],
        shuffle=False,
        optimizer=job["optimizer"],
        learning_rate=job["rate"],
        threads=job["threads"],
        backend=job["engine"],
        memory_budget=job.get("budget"),
        lora_rank=job["rank"],
        task=job["task"],
    )
    with contextlib.suppress(KeyboardInterrupt):
        onert_train.load(job["model"]).fit(onert_train.Data(job["x"], job["y"]), settings, Watch())
    result["peak_mb"] = peak_megabytes()
    stepper = onert_train.load(job["model"]).stepper(settings)
    result["losses"] = [
        stepper.step(*batch) for batch in itertools.islice(batches(job), _FIRST_STEPS)
    ]
    return result


def batches(job: dict):
    x, y, size = np.load(job["x"], mmap_mode="r"), np.load(job["y"]), job["batch"]
    for start in itertools.cycle(range(0, len(y), size)):
        yield np.array(x[start : start + size]), y[start : start + size]


def run_peer(job: dict, clock: Clock) -> dict:
    if job["engine"] == "onert":
        os.environ["NUM_THREADS"] = str(job["threads"])
        from .onert_session import OnertSession

        session = OnertSession(
            job["model"],
            batch_size=job["batch"],
            learning_rate=job["rate"],
            optimizer=job["optimizer"],
        )
        one_hot = np.eye(job["classes"], dtype=np.float32)

        def step(x, labels):
            return session.step(x, one_hot[labels])
    elif job["task"] == "language":
        from .smollm2 import NAME, Peer

        name = "distilbert/distilgpt2" if Path(job["model"]).stem == "distilgpt2" else NAME
        step = Peer(job["rate"], job["threads"], job["rank"], name).step
    elif Path(job["model"]).stem == "minilm":
        from .minilm import Peer

        step = Peer(job["rate"], job["threads"], job["rank"]).step
    else:
        from onert_train.model import load, state_of

        from .peers import TensorFlowPeer, TorchPeer

        state = state_of(load(job["model"]))
        kind = TorchPeer if job["engine"] == "pytorch" else TensorFlowPeer
        step = kind(state.graph, job["optimizer"], job["rate"], job["threads"]).step
        state.release_file()
    losses = []
    for batch in batches(job):
        losses.append(step(*batch))
        clock.tick()
        if clock.is_done():
            break
    return {"losses": losses[:_FIRST_STEPS], "peak_mb": peak_megabytes()}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    clock = Clock(job["seconds"])
    result = (run_ours if job["engine"] in ("native", "numpy") else run_peer)(job, clock)
    print(json.dumps({**result, "ms": clock.milliseconds()}))
