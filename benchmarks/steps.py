"""Time and peak memory of a training step: onert-train, onert, PyTorch and TensorFlow.

Every engine trains the same file on the same data in a process of its own. The engines take turns
for several rounds, and each figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onert_train
from onert_train.machine import usable_cores
from onert_train.model import state_of
from onert_train.tasks.language.form import form_of, is_language_model

from .models import ROOT, VOCABULARY, find_model
from .smollm2 import TOKENS

PEERS = ("onert", "pytorch", "tensorflow")
VARIANTS = {
    "native": {"engine": "native"},
    "numpy": {"engine": "numpy"},
    "native, 1 thread": {"engine": "native", "threads": 1},
    "native, 140MB budget": {"engine": "native", "budget": 140 << 20},
    "native, 400MB budget": {"engine": "native", "budget": 400 << 20},
    **{peer: {"engine": peer} for peer in PEERS},
}
OURS = ("native", "numpy")
EVERYONE = (*OURS, *PEERS)


class Case(NamedTuple):
    model: str
    batch: int
    batches: int
    variants: tuple[str, ...] = EVERYONE
    optimizer: str = "adam"
    rate: float = 1e-4
    rounds: int = 3
    vocabulary: int = VOCABULARY
    rank: int | None = None  # Of LoRA.


CASES = {
    "mobilenetv2": Case(
        "mobilenetv2", 8, 2, ("native, 1 thread", "native, 140MB budget", *EVERYONE)
    ),
    "mobilenetv2-batch1": Case("mobilenetv2", 1, 4, ("native, 1 thread", *EVERYONE), rounds=2),
    "mobilenetv2-batch64": Case("mobilenetv2", 64, 1, OURS, rounds=1),
    "inceptionv3": Case("inceptionv3", 4, 2, rounds=2),
    "inceptionv3-sgd": Case("inceptionv3", 4, 1, ("native", "pytorch"), "sgd", 1e-3, rounds=1),
    "mobilenetv2-uint8": Case("mobilenet_v2_1.0_224_quant.tflite", 8, 2, OURS, rounds=2),
    "resnet18": Case("resnet18", 8, 2),
    "keras_cnn_flatten": Case("keras_cnn_flatten.tflite", 32, 50, rounds=5),
    "keras_mlp": Case("keras_mlp.tflite", 32, 50, rounds=5),
    "transformer": Case("transformer", 32, 10, rounds=2),
    "minilm": Case("minilm", 16, 8, (*OURS, "pytorch"), vocabulary=30522),
    "minilm-lora": Case("minilm", 16, 8, (*OURS, "pytorch"), vocabulary=30522, rank=8),
    "smollm2-int8": Case("smollm2_int8", 4, 2, ("native, 400MB budget", *OURS, "pytorch"), rank=8),
    "smollm2-int4": Case("smollm2_int4", 4, 2, ("native", "pytorch"), rounds=1, rank=8),
    "distilgpt2": Case("distilgpt2", 4, 2, ("native", "pytorch"), rounds=2, rank=8),
}


def sgemm_peak() -> float:
    """GFLOP/s of BLAS on all cores, at its best."""
    a, best = np.ones((2048, 2048), np.float32), np.inf
    for _ in range(8):
        started = time.perf_counter()
        a @ a
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best / 1e9


def measure(job: dict) -> dict | None:
    command = [sys.executable, "-m", "benchmarks.one_engine", json.dumps(job)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        print(f"  {job['engine']} did not run: {reason[:150]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def make_job(case: Case, model: Path, folder: Path, seconds: float) -> tuple[dict, float]:
    """The job for `one_engine`, and the step's GFLOP."""
    state = state_of(onert_train.load(model))
    graph, rng, count = state.graph, np.random.default_rng(0), case.batch * case.batches
    source, classes = graph.tensors[graph.inputs[0]], graph.tensors[graph.outputs[0]].shape[-1]
    shape = (count, *source.shape[1:])
    if source.dtype.kind == "f":
        x = rng.standard_normal(shape)
    else:
        x = rng.integers(256 if source.is_real else case.vocabulary, size=shape)
    x, y, runs = x.astype(source.dtype), rng.integers(classes, size=count), 1
    if is_language := is_language_model(state):
        x, y = rng.integers(form_of(state).vocabulary, size=(2, count, TOKENS))
        runs = TOKENS if state.decoder() else 1
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    # Each product is done three times, but LoRA needs no gradient for the weights, and the first
    # layer none for its input.
    flops = sum(
        n * runs * (2 if case.rank or graph.inputs[0] in op.inputs else 3)
        for op, n in state.survey.flops.items()
    )
    job = {
        "model": str(model),
        "x": str(folder / "x.npy"),
        "y": str(folder / "y.npy"),
        "classes": classes,
        "task": "language" if is_language else None,
    }
    job |= {"batch": case.batch, "optimizer": case.optimizer, "rate": case.rate, "rank": case.rank}
    return job | {"threads": usable_cores(), "seconds": seconds}, flops * case.batch / 1e9


def is_in_the_race(name: str, results: dict[str, list]) -> bool:
    """Turns even out the machine's moods, which matters only for those that are compared."""
    if not results[name]:
        return True
    if not all(results[name]) or name == "numpy":
        return False
    best = {n: min(r["ms"] for r in runs) for n, runs in results.items() if runs and all(runs)}
    return name not in PEERS or best[name] < 1.5 * min(best[n] for n in best if n in PEERS)


def run_case(job: dict, variants: list[str], rounds: int) -> dict[str, dict]:
    results = {name: [] for name in variants}
    for _ in range(rounds):
        for name in [name for name in variants if is_in_the_race(name, results)]:
            results[name].append(measure(job | VARIANTS[name]))
    return {
        name: runs[0] | {key: statistics.median(r[key] for r in runs) for key in ("ms", "peak_mb")}
        for name, runs in results.items()
        if all(runs)
    }


def print_table(results: dict[str, dict], gflop: float, peak: float) -> None:
    fastest = min((results[peer]["ms"] for peer in PEERS if peer in results), default=None)
    print(
        "| Engine | ms a step | Speed against the fastest peer | Share of sgemm peak | Peak MB | "
        "Planned MB | First losses |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, result in results.items():
        speed = f"{fastest / result['ms']:.2f}x" if fastest else ""
        planned = f"{result['planned_mb']:.0f}" if "planned_mb" in result else ""
        losses = " ".join(f"{loss:.4f}" for loss in result["losses"])
        share = gflop / (result["ms"] / 1000) / peak
        print(
            f"| {name} | {result['ms']:.4g} | {speed} | {share:.0%} | {result['peak_mb']:.0f} | "
            f"{planned} | {losses} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--engines", nargs="+", default=EVERYONE, choices=EVERYONE)
    parser.add_argument("--rounds", type=int, help="instead of each case's own number")
    parser.add_argument("--seconds", type=float, default=2, help="timed per engine and round")
    parser.add_argument(
        "--models",
        type=Path,
        default=ROOT.parent / "shared/models",
        help="the folder of converted/ and public/",
    )
    parser.add_argument("--keep", type=Path, help="a folder in which built models stay")
    arguments, peak = parser.parse_args(), sgemm_peak()
    print(f"{usable_cores()} cores, sgemm peak {peak:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases or CASES:
            case = CASES[name]
            if not (
                model := find_model(case.model, arguments.models, arguments.keep or Path(folder))
            ):
                print(f"\n{name}: skipped, since {arguments.models} lacks the file")
                continue
            job, gflop = make_job(case, model, Path(folder), arguments.seconds)
            print(
                f"\n{name}: batch {case.batch}, {case.optimizer}, {gflop:.3g} GFLOP a step\n",
                flush=True,
            )
            variants = [v for v in case.variants if VARIANTS[v]["engine"] in arguments.engines]
            print_table(run_case(job, variants, arguments.rounds or case.rounds), gflop, peak)


if __name__ == "__main__":
    main()
