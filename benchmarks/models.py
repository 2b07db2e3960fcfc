"""Builds or finds the models that the benchmarks train."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from onert_train import GraphBuilder

from . import smollm2, yolo
from .common import ROOT, run_example

VOCABULARY_SIZE = 1000


def write_transformer(
    path: Path, layers: int = 2, tokens: int = 64, width: int = 128, heads: int = 4
) -> None:
    """Write an untrained transformer encoder that sorts token sequences into 10 classes."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    op = builder.op

    def dense(x: int, units: int) -> int:
        fan_in = builder.shape(x)[-1]
        weights = rng.normal(0, fan_in**-0.5, (units, fan_in))
        return op("FULLY_CONNECTED", x, weights, np.zeros(units), keep_num_dims=True)

    def project_to_heads(x: int) -> int:
        return op("TRANSPOSE", op("RESHAPE", dense(x, width), [1, tokens, heads, -1]), [0, 2, 1, 3])

    embeddings = rng.normal(size=(VOCABULARY_SIZE, width))
    x = op("GATHER", embeddings, builder.input((1, tokens), np.int32))
    for _ in range(layers):
        y = op("RMS_NORM", x, np.ones(width), epsilon=1e-6)
        scores = op("BATCH_MATMUL", project_to_heads(y), project_to_heads(y), adjoint_rhs=True)
        attention = op("SOFTMAX", scores, beta=(width / heads) ** -0.5)
        y = op("BATCH_MATMUL", attention, project_to_heads(y))
        y = op("RESHAPE", op("TRANSPOSE", y, [0, 2, 1, 3]), [1, tokens, width])
        x = op("ADD", x, dense(y, width))
        y = dense(op("RMS_NORM", x, np.ones(width), epsilon=1e-6), 4 * width)
        x = op("ADD", x, dense(op("GELU", y), width))
    builder.build(op("SOFTMAX", dense(op("MEAN", x, [1]), 10))).save(path)


def find_model(name: str, models: Path, build_folder: Path) -> Path | None:
    """Return a model's path. A .tflite is looked up under `models`; any other is built once."""
    if name.endswith(".tflite"):
        return next(models.glob(f"*/{name}"), None)
    if name.startswith("smollm2_"):
        return smollm2.bundle(name.removeprefix("smollm2_"), build_folder)
    path = build_folder / (f"{name}.tflite" if name == "yolov8n" else f"{name}.circle")
    if path.exists():
        return path
    if name == "transformer":
        write_transformer(path)
    elif name == "yolov8n":
        yolo.write_model(models / "public/openmv_yolov8n_192.tflite", path)
    elif name == "distilgpt2":
        run_example("distilgpt2/export_model.py", path, "--tokens", smollm2.SEQUENCE_LENGTH)
    elif name == "minilm":
        subprocess.run([sys.executable, "-m", "benchmarks.minilm", path], cwd=ROOT, check=True)
    else:
        run_example(f"{name}/build_model.py", path)
    return path
