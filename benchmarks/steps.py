"""Time and peak memory of a training step in onert-train, onert, PyTorch and TensorFlow.

Every engine trains the same file on the same data, in its own process. The engines take turns for
several rounds, and each result is the median of the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onert_train
from onert_train.analysis.model_info import ModelInfo
from onert_train.machine import count_usable_cores
from onert_train.tasks.causal_lm.signature import find_language_signature
from tests.support import state_of

from . import yolo
from .common import ROOT, add_models_option, describe_processor
from .models import VOCABULARY_SIZE, find_model
from .smollm2 import SEQUENCE_LENGTH
from .time_engine import BACKENDS, Job

BASELINES = ("onert", "pytorch", "tensorflow")
ENGINES = (*BACKENDS, *BASELINES)
OURS = ("native", "native, mixed", "numpy")
VARIANTS = {  # A table row's title, and the fields of `Job` that it sets.
    **{engine: {"engine": engine} for engine in ENGINES},
    "native, mixed": {"engine": "native", "precision": "mixed"},
    "native, 1 thread": {"engine": "native", "threads": 1},
    "native, 140MB budget": {"engine": "native", "memory_budget": 140 << 20},
    "native, 400MB budget": {"engine": "native", "memory_budget": 400 << 20},
}
MAX_BASELINE_SLOWDOWN = 1.5  # A baseline this much slower than the fastest gets no more rounds.
BERT_VOCABULARY_SIZE = 30522
# These keep PyTorch, TensorFlow and the libraries that they call to AVX2.
AVX2_VARIABLES = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Case(NamedTuple):
    """A model to time, and how to train it."""

    model: str
    batch_size: int
    num_batches: int
    variants: tuple[str, ...] = (*OURS, *BASELINES)
    optimizer: str = "adam"
    learning_rate: float = 1e-4
    rounds: int = 3
    vocabulary_size: int = VOCABULARY_SIZE
    lora_rank: int | None = None


MINILM = Case("minilm", 16, 8, (*OURS, "pytorch"), vocabulary_size=BERT_VOCABULARY_SIZE)
CASES = {
    "mobilenetv2": Case(
        "mobilenetv2", 8, 2, ("native, 1 thread", "native, 140MB budget", *OURS, *BASELINES)
    ),
    "mobilenetv2-batch1": Case(
        "mobilenetv2", 1, 4, ("native, 1 thread", *OURS, *BASELINES), rounds=2
    ),
    "mobilenetv2-batch64": Case("mobilenetv2", 64, 1, BACKENDS, rounds=1),
    "inceptionv3": Case("inceptionv3", 4, 2, rounds=2),
    "inceptionv3-sgd": Case("inceptionv3", 4, 1, ("native", "pytorch"), "sgd", 1e-3, rounds=1),
    "mobilenetv2-uint8": Case("mobilenet_v2_1.0_224_quant.tflite", 8, 2, OURS, rounds=2),
    "resnet18": Case("resnet18", 8, 2),
    "yolov8n": Case("yolov8n", 8, 1, ("native", "native, mixed", "pytorch"), rounds=2),
    "keras_cnn_flatten": Case("keras_cnn_flatten.tflite", 32, 50, rounds=5),
    "keras_mlp": Case("keras_mlp.tflite", 32, 50, rounds=5),
    "transformer": Case("transformer", 32, 10, rounds=2),
    "minilm": MINILM,
    "minilm-lora": MINILM._replace(lora_rank=8),
    "smollm2-int8": Case(
        "smollm2_int8", 4, 2, ("native, 400MB budget", *OURS, "pytorch"), lora_rank=8
    ),
    "smollm2-int4": Case("smollm2_int4", 4, 2, ("native", "pytorch"), rounds=1, lora_rank=8),
    "distilgpt2": Case("distilgpt2", 4, 2, ("native", "pytorch"), rounds=2, lora_rank=8),
}


def measure_sgemm_peak() -> float:
    """Return the best GFLOP/s of a float32 matrix product in BLAS, on all cores."""
    size = 2048
    matrix = np.ones((size, size), np.float32)
    best = np.inf
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best / 1e9


def measure(job: Job) -> dict | None:
    """Run a job in a new process. Return its results, or None if the engine cannot run it."""
    command = [sys.executable, "-m", "benchmarks.time_engine", json.dumps(job._asdict())]
    environment = os.environ | (AVX2_VARIABLES if job.uses_avx2 else {})
    process = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    if process.returncode:
        reason = (process.stderr.strip().splitlines() or [f"status {process.returncode}"])[-1]
        print(f"  {job.engine} did not run: {reason[:150]}", file=sys.stderr)
        return None
    return json.loads(process.stdout.splitlines()[-1])


def make_job(case: Case, model: Path, folder: Path, seconds: float) -> tuple[Job, float]:
    """Write random data into `folder`. Return the job, and the GFLOP of one step."""
    state = state_of(onert_train.load(model))
    graph = state.graph
    input_tensor = graph.tensors[graph.inputs[0]]
    num_classes = graph.tensors[graph.outputs[0]].shape[-1]
    num_samples = case.batch_size * case.num_batches
    shape = (num_samples, *input_tensor.shape[1:])
    rng = np.random.default_rng(0)
    if input_tensor.dtype.kind == "f":
        x = rng.standard_normal(shape)
    else:  # Quantized pixels, or token ids.
        x = rng.integers(256 if input_tensor.is_real else case.vocabulary_size, size=shape)
    x = x.astype(input_tensor.dtype)
    y = rng.integers(num_classes, size=num_samples)
    task = None
    calls_per_sample = 1
    if ModelInfo(state).is_language_model:
        task = "language"
        x, y = rng.integers(
            find_language_signature(ModelInfo(state)).vocab_size,
            size=(2, num_samples, SEQUENCE_LENGTH),
        )
        if state.decoder():  # The graph computes one token.
            calls_per_sample = SEQUENCE_LENGTH
    inputs, targets = folder / "x.npy", folder / "y.npy"
    if ModelInfo(state).detector:
        task = "detect"
        inputs = targets = folder / "images with boxes"
        yolo.write_images(inputs, num_samples)
    else:
        np.save(inputs, x)
        np.save(targets, y)

    # Training does each product three times: forward, and for the gradients of the input and the
    # weights. LoRA needs no gradient of the weights, and the first layer none of its input.
    sample_flops = 0
    for operation, forward_flops in state.report.flops.items():
        num_products = 2 if case.lora_rank or graph.inputs[0] in operation.inputs else 3
        sample_flops += forward_flops * calls_per_sample * num_products
    job = Job(
        model=str(model),
        inputs=str(inputs),
        targets=str(targets),
        num_classes=num_classes,
        task=task,
        batch_size=case.batch_size,
        optimizer=case.optimizer,
        learning_rate=case.learning_rate,
        lora_rank=case.lora_rank,
        threads=count_usable_cores(),
        seconds=seconds,
    )
    return job, sample_flops * case.batch_size / 1e9


def needs_another_round(variant: str, results: dict[str, list]) -> bool:
    """Return whether to measure a variant again.

    Rounds average out the machine's noise, which only matters for results that are close.
    """
    if not results[variant]:
        return True
    if None in results[variant] or variant == "numpy":
        return False
    if variant not in BASELINES:
        return True
    best_ms = {
        name: min(run["ms"] for run in runs)
        for name, runs in results.items()
        if name in BASELINES and runs and None not in runs
    }
    return best_ms[variant] < MAX_BASELINE_SLOWDOWN * min(best_ms.values())


def run_case(job: Job, variants: list[str], rounds: int) -> dict[str, dict]:
    """Return the results of each variant that ran, with the median time and peak memory."""
    results = {variant: [] for variant in variants}
    for _ in range(rounds):
        for variant in [name for name in variants if needs_another_round(name, results)]:
            results[variant].append(measure(job._replace(**VARIANTS[variant])))
    summaries = {}
    for variant, runs in results.items():
        if None not in runs:
            medians = {key: statistics.median(r[key] for r in runs) for key in ("ms", "peak_mb")}
            summaries[variant] = runs[0] | medians
    return summaries


def print_table(results: dict[str, dict], step_gflop: float, sgemm_peak: float) -> None:
    baseline_ms = min((results[name]["ms"] for name in BASELINES if name in results), default=None)
    print(
        "| Engine | ms a step | Speed against the fastest baseline | Share of sgemm peak | "
        "Peak MB | Planned MB | First losses |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, result in results.items():
        speed = f"{baseline_ms / result['ms']:.2f}x" if baseline_ms else ""
        planned = f"{result['planned_mb']:.0f}" if "planned_mb" in result else ""
        losses = " ".join(f"{loss:.4f}" for loss in result["losses"])
        share = step_gflop / (result["ms"] / 1000) / sgemm_peak
        print(
            f"| {name} | {result['ms']:.4g} | {speed} | {share:.0%} | {result['peak_mb']:.0f} | "
            f"{planned} | {losses} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--engines", nargs="+", default=ENGINES, choices=ENGINES)
    parser.add_argument("--rounds", type=int, help="overrides each case's number of rounds")
    parser.add_argument("--seconds", type=float, default=2, help="timed per engine and round")
    parser.add_argument("--avx2", action="store_true", help="keep all engines from using AVX-512")
    add_models_option(parser)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the built models")
    arguments = parser.parse_args()
    sgemm_peak = measure_sgemm_peak()
    print(f"{describe_processor()}, sgemm peak {sgemm_peak:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases or CASES:
            case = CASES[name]
            model = find_model(case.model, arguments.models, arguments.keep or Path(folder))
            if not model:
                print(f"\n{name}: skipped, since {arguments.models} lacks the file")
                continue
            job, gflop = make_job(case, model, Path(folder), arguments.seconds)
            job = job._replace(uses_avx2=arguments.avx2)
            title = f"{name}: batch {case.batch_size}, {case.optimizer}, {gflop:.3g} GFLOP a step"
            print(f"\n{title}\n", flush=True)
            variants = [v for v in case.variants if VARIANTS[v]["engine"] in arguments.engines]
            print_table(run_case(job, variants, arguments.rounds or case.rounds), gflop, sgemm_peak)


if __name__ == "__main__":
    main()
