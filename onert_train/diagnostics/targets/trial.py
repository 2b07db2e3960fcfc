"""Tries model files in a runtime, in a process of their own, since a runtime may abort on one.

This module is also that process's program. It ends each file's messages with a line of JSON.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...state import ModelState
from .runtimes import RUNTIMES

_RESULT_MARK = "\nTRIAL RESULT "
_ARENA = re.compile(r"Arena allocation total (\d+)")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|h):\d+:? ?")
_TIMING_SECONDS = 1.0
_MAX_TIMED_RUNS = 200
_MAX_MESSAGE_LENGTH = 200


class Trial(NamedTuple):
    """The outcome of running one file."""

    error: str | None = None  # The runtime's own words, if it failed.
    latency: float | None = None  # In seconds.
    arena: int | None = None


def try_files(runtime: str, paths: Sequence[Path], threads: int, is_timed: bool) -> list[Trial]:
    """Run each file on inputs of zeros."""
    trials: list[Trial] = []
    while len(trials) < len(paths):
        arguments = [runtime, threads, _TIMING_SECONDS if is_timed else 0, *paths[len(trials) :]]
        process = subprocess.run(
            [sys.executable, "-m", __name__, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        messages, *results = process.stdout.split(_RESULT_MARK)
        for text in results:
            result, _, next_messages = text.partition("\n")
            trials.append(_make_trial(json.loads(result), messages))
            messages = next_messages
        if len(trials) < len(paths):
            trials.append(Trial(error=_find_reason(messages, "the runtime crashed")))
    return trials


def _make_trial(result: dict[str, str | float], messages: str) -> Trial:
    if "error" in result:
        return Trial(error=_find_reason(messages, str(result["error"])))
    arena = _ARENA.search(messages)
    return Trial(latency=float(result["latency"]), arena=int(arena[1]) if arena else None)


def _find_reason(messages: str, fallback: str) -> str:
    """Return the first thing that a runtime said of a failure."""
    lines = [line for line in messages.splitlines() if line and not line.startswith("INFO")]
    reason = (lines or fallback.splitlines() or ["it failed"])[0]
    return _SOURCE_LOCATION.sub("", reason).strip()[:_MAX_MESSAGE_LENGTH]


def _measure_latency(runtime: str, path: Path, threads: int, seconds: float) -> float:
    """Return the median time of a run, over as many runs as fit into `seconds`."""
    graph = ModelState.open(path.name, path).file.subgraphs[0]
    inputs = [np.zeros(graph.tensors[i].shape, graph.tensors[i].dtype) for i in graph.inputs]
    model = RUNTIMES[runtime](path, threads)
    durations: list[float] = []
    while not durations or (sum(durations) < seconds and len(durations) < _MAX_TIMED_RUNS):
        start = time.perf_counter()
        model.run(inputs, len(graph.outputs))
        durations.append(time.perf_counter() - start)
    model.print_arena()
    return statistics.median(durations)


def _main(runtime: str, threads: str, seconds: str, *paths: str) -> None:
    for path in paths:
        result: dict[str, str | float]
        try:
            result = {
                "latency": _measure_latency(runtime, Path(path), int(threads), float(seconds))
            }
        except Exception as error:  # Each runtime has exceptions of its own.
            result = {"error": str(error)}
        print(_RESULT_MARK + json.dumps(result), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
